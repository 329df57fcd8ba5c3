"""Read data from a URL or the Hugging Face hub: download it and check it at each launch, or stream it in byte ranges.

`datasets` finds a hub dataset's files, but flatlm's readers parse them. `datasets` would infer each file's schema from
its first records, so a later null or a new key would end a stream, and it turns 007 in a CSV into 7. We use its parsers
only for what ours cannot read: archives, line-by-line text, and unusual options in a dataset card.
"""

import contextlib
import dataclasses
import filecmp
import functools
import io
import itertools
import json
import shutil
import time
import urllib.parse
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import requests
from fsspec.spec import AbstractBufferedFile
from huggingface_hub import hf_hub_download, hf_hub_url, is_offline_mode
from huggingface_hub.utils import build_hf_headers

from config import Source
from flatlm.common import hub, network
from flatlm.common.console import warn
from flatlm.common.errors import UnreachableError, UserError, first_line, redact
from flatlm.common.files import atomic_write, write_text
from flatlm.common.textfiles import CHUNK
from flatlm.sources.columnar import read_columnar
from flatlm.sources.folders import split_name
from flatlm.sources.readers import ROW_FILES, read_file, suffix
from flatlm.sources.records import OR_ONLY, Record, Shard, digest, listed, numbered

BLOCK_BYTES = 2**22  # bytes fetched by one range request
PARQUET_BLOCK_BYTES = 2**18  # covers small columns in one request; a larger block would fetch data twice
SILENCE = 60  # seconds for which cached files are not checked again after their host fails to respond
# Dataset card options that flatlm's readers either follow or detect by themselves.
UNDERSTOOD = {"name", "version", "description", "data_dir", "data_files", "features", "columns", "filters", "sep"}
_silent_since: dict[str, float] = {}
ask_hub = functools.partial(hub.ask, kind="dataset")


def file_name(url: str) -> str:
    name = Path(urllib.parse.urlparse(url).path).name
    return name if name.strip(".") else "index.txt"


def get(url: str, span: range | None = None, headers: dict[str, str] | None = None) -> requests.Response:
    """Request the file, or a range of its bytes, and return the response with its body unread."""
    if span is not None:
        headers = {**(headers or {}), "Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
    response = requests.get(url, headers=headers, stream=True, timeout=network.TIMEOUT)
    if response.status_code != 416:  # "range not satisfiable", which is the reply for an empty file
        response.raise_for_status()
        if response.headers.get("Content-Type", "").startswith("text/html") and "htm" not in suffix(file_name(url)):
            raise UserError(f"{url} is a web page, not the file itself. Use the file's raw link")
    return response


def version_of(response: requests.Response) -> dict[str, Any]:
    header = response.headers.get
    size = header("Content-Range", header("Content-Length", "")).rpartition("/")[2]
    return {"size": int(size) if size.isdigit() else None, "stamp": header("ETag") or header("Last-Modified")}


def refresh(url: str, fetch: Callable[[], None], is_cached: bool) -> None:
    """Call `fetch` to update the cache. If that fails, as it does offline, use the cached copy if there is one."""
    host = urllib.parse.urlparse(url).netloc
    if is_cached and time.monotonic() - _silent_since.get(host, -SILENCE) < SILENCE:
        return
    try:
        network.retried(fetch, url, tries=2 if is_cached else network.TRIES)
    except requests.RequestException as error:
        if not is_cached:
            raise UnreachableError(url, error) from error
        if error.response is None:
            _silent_since[host] = time.monotonic()
        warn(f"{url} cannot be checked ({first_line(error)}), so the cached copy is used")


def download(url: str, cache: Path) -> Path:
    """Return the cached copy, downloading it again if the server's file changed. Only new content changes its mtime."""
    path = cache / "downloads" / digest(url) / file_name(url)
    record = path.with_name(".downloaded")
    known = json.loads(record.read_bytes()) if record.exists() else {}
    is_cached = path.exists() and known.get("bytes") in (None, path.stat().st_size)

    def fetch() -> None:
        with get(url) as response:
            version = version_of(response)
            if is_cached and version["stamp"] and version == known.get("version"):
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as partial:
                with partial.open("wb") as file:
                    file.writelines(response.iter_content(CHUNK))
                if is_cached and filecmp.cmp(path, partial, shallow=False):
                    shutil.copystat(path, partial)
        write_text(record, json.dumps({"version": version, "bytes": path.stat().st_size}))

    refresh(url, fetch, is_cached)
    return path


def url_version(url: str, cache: Path, streamed: bool) -> dict[str, Any]:
    """Return the file's size and a stamp that changes with its content. Offline, return the last values seen."""
    if not streamed:
        stat = download(url, cache).stat()
        return {"size": stat.st_size, "stamp": stat.st_mtime_ns}
    record = cache / "downloads" / digest(url) / ".streamed"

    def fetch() -> None:
        with get(url, range(1)) as response:  # signed URLs do not allow HEAD requests
            seen = json.dumps(version_of(response))
        if not record.exists() or record.read_text(encoding="utf-8") != seen:  # a filled cache may be read-only
            record.parent.mkdir(parents=True, exist_ok=True)
            write_text(record, seen)

    refresh(url, fetch, record.exists())
    return json.loads(record.read_bytes())


@dataclasses.dataclass
class RemoteFile:
    """A URL that the readers can use like a Path. Failures raise ConnectionError, which a stream retries."""

    url: str
    label: str  # its name in messages
    download: Callable[[], Path]
    streamed: bool
    headers: dict[str, str] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.name, self.download = file_name(self.url), functools.cache(self.download)

    def __str__(self) -> str:
        return self.label

    @contextlib.contextmanager
    def request(self, span: range) -> Iterator[requests.Response | None]:
        """Request the bytes in `span`. Yield None if the server does not support range requests."""
        try:
            with get(self.url, span, self.headers) as response:
                yield response if response.status_code == 206 else None
        except OSError as error:
            raise ConnectionError(first_line(error)) from error

    @functools.cached_property
    def size(self) -> int:
        """Return the file's size, or 0 if the file cannot be read in ranges."""
        with self.request(range(1)) as response:
            return (response and version_of(response)["size"]) or 0

    def read_range(self, start: int, end: int) -> bytes:
        """Fetch one block. Each has its own request, because a server closes a connection that sits idle."""
        with self.request(span := range(start, min(end, self.size))) as response:
            if response and version_of(response)["size"] != self.size:
                raise UserError(f"{self} changed while it was being read. Restore the file, then use --resume")
            if not response or len(response.content) != len(span):
                raise ConnectionError("the server did not send the range that was asked for")
            return response.content

    def open(self, mode: str) -> Any:
        if not (self.streamed and self.size):
            return self.download().open("rb")

        class Ranges(AbstractBufferedFile):  # fsspec's own HTTP file notices neither a changed file nor a short reply
            _fetch_range = staticmethod(self.read_range)

        block = PARQUET_BLOCK_BYTES if suffix(self) == ".parquet" else BLOCK_BYTES
        return io.BufferedReader(Ranges(None, self.label, block_size=block, size=self.size))


def url_shard(url: str, source: Source, wanted: Collection[str], cache: Path) -> Shard:
    file = RemoteFile(url, redact(url), functools.partial(download, url, cache), source.streaming)
    return functools.partial(read_file, file, source, wanted)


def dataset_builder(name: str, source: Source, commit: str, folder: Path) -> Any:
    import datasets

    # By default `datasets` retries for minutes before it reports a failure. Our callers do their own retrying.
    datasets.config.STREAMING_READ_MAX_RETRIES = datasets.config.STREAMING_OPEN_MAX_RETRIES = 1
    for wait in (name for name in dir(datasets.config) if name.endswith("RETRY_INTERVAL")):
        setattr(datasets.config, wait, 0)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # this contacts a host that mirror users cannot reach
    # After a failure, `datasets` falls back to its newest cached copy of any revision, so each commit gets its own
    # cache.
    options = {"revision": commit, "cache_dir": str(folder / "datasets")}
    return ask_hub(lambda: datasets.load_dataset_builder(name, source.subset, **options), name)


def settled_split(name: str, split: str, present: list[str]) -> str:
    """Resolve a split that ends in OR_ONLY to the dataset's name for it. Return any other split unchanged."""
    if not split.endswith(OR_ONLY):
        return split
    split = split.removesuffix(OR_ONLY)
    if fitting := present if len(present) == 1 else [own for own in present if split_name(own) == split]:
        return split if split in fitting else fitting[0]
    advice = f"Choose one with data.val_sources=[{{path: {name}, split: NAME}}]"
    advice = "Set data.test_path to a file, or set data.test_fraction" if split == "test" else advice
    raise UserError(f"{name} has no split {split}, only: {listed(present)}. {advice}")


def find_files(builder: Any, name: str, split: str, commit: str) -> dict[str, Any] | None:
    """Return the split's files, with the card's columns and filters, or None if our readers cannot parse them."""
    config = builder.config
    if builder.name not in ("parquet", "arrow", "json", "csv") or "[" in split:  # as in train[:10%]
        return None
    options, defaults = {field.name for field in dataclasses.fields(config)} - UNDERSTOOD, type(config)()
    if any(getattr(config, option) != getattr(defaults, option) for option in options):
        return None
    splits = list(config.data_files) if split == "all" else [part.strip() for part in split.split("+")]
    if not set(splits) <= set(config.data_files):
        raise UserError(f"{name} has no split {split}. Set the source's `split` to one of: {listed(config.data_files)}")
    prefix = f"hf://datasets/{name}@{commit}/"
    files = [file for part in splits for file in config.data_files[part]]
    if not all(file.startswith(prefix) and suffix(Path(file)) in ROW_FILES for file in files):
        return None
    card = {option: getattr(config, option, None) for option in ("columns", "filters")}
    return {"files": [file.removeprefix(prefix) for file in files], "card": card}


def parsed_by_datasets(builder: Any, name: str, split: str, streaming: bool) -> list[Shard]:
    if not streaming:
        ask_hub(builder.download_and_prepare, name)
    dataset = ask_hub(lambda: (builder.as_streaming_dataset if streaming else builder.as_dataset)(split), name)
    count = dataset.num_shards if streaming else 1

    def records(index: int, start: int) -> Iterator[Record]:
        where = f"{name}, shard {index}" if count > 1 else name
        try:
            yield from numbered(itertools.islice(dataset.shard(count, index), start, None), where, start)
        except Exception as error:
            if network.is_transient(error):
                raise ConnectionError(first_line(error)) from error
            raise UserError(f"`datasets` cannot read {where} ({first_line(error)}). Check its files") from None

    return [functools.partial(records, index) for index in range(count)]


def hub_shards(name: str, source: Source, wanted: Collection[str], cache: Path) -> list[Shard]:
    commit = hub.commit_of(name, source.revision, "dataset")
    # Cache the commit's file list: it never changes, and for a large dataset it takes minutes to fetch.
    stored = cache / "hub" / commit / f"{digest(source.subset, source.split)}.json"
    if not stored.exists():
        builder = dataset_builder(name, source, commit, stored.parent)
        split = settled_split(name, source.split or "train", list(map(str, builder.config.data_files)))
        if not (listing := find_files(builder, name, split, commit)):
            return parsed_by_datasets(builder, name, split, source.streaming)
        stored.parent.mkdir(parents=True, exist_ok=True)
        write_text(stored, json.dumps(listing))
    listing = json.loads(stored.read_bytes())
    source = dataclasses.replace(source, encoding=None, header=None)  # data.encoding is meant for the user's own files
    place: dict[str, Any] = {"repo_type": "dataset", "revision": commit}

    def records(file: str, start: int) -> Iterator[Record]:
        download = functools.partial(ask_hub, lambda: Path(hf_hub_download(name, file, **place)), name)
        streamed = source.streaming and not is_offline_mode()
        remote = RemoteFile(hf_hub_url(name, file, **place), f"{name}/{file}", download, streamed, build_hf_headers())
        if any(listing["card"].values()):
            return read_columnar(remote, start, **listing["card"])
        return read_file(remote, source, wanted, start)

    return [functools.partial(records, file) for file in listing["files"]]
