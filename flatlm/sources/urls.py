"""Files at a URL: downloaded into the cache and checked at each launch, or read in ranges while training."""

import dataclasses
import filecmp
import functools
import io
import json
import shutil
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tenacity

from flatlm.common import network
from flatlm.common.console import warn
from flatlm.common.errors import UnreachableError, UserError, first_line
from flatlm.common.files import atomic_write, write_text
from flatlm.common.textfiles import CHUNK
from flatlm.sources.readers import suffix
from flatlm.sources.records import digest

BLOCK_BYTES = 2**22  # of one request
PARQUET_BLOCK_BYTES = 2**18  # enough to bring small columns along in one request; more would be fetched twice
SILENCE = 60  # seconds for which a host that did not answer is not asked again, about what the cache has
_silent_since: dict[str, float] = {}


def is_url(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def file_name(url: str) -> str:
    name = Path(urllib.parse.urlparse(url).path).name
    return name if name.strip(".") else "index.txt"


def cache_path(url: str, cache: Path) -> Path:
    return cache / "downloads" / digest(url) / file_name(url)


def get(url: str, headers: dict[str, str]) -> Any:
    """The response, with its body still unread."""
    import requests

    response = requests.get(url, headers=headers, stream=True, timeout=network.TIMEOUT)
    if response.status_code == 416:  # an empty file has no first byte
        return response
    if not response.ok:
        response.close()
        response.raise_for_status()
    if response.headers.get("Content-Type", "").startswith("text/html") and "htm" not in suffix(file_name(url)):
        response.close()
        raise UserError(f"{url} is a web page, not the file itself. Use the file's raw link")
    return response


def get_range(url: str, start: int, stop: int, headers: dict[str, str]) -> Any:
    return get(url, headers | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"})


def size_of(response: Any) -> int | None:
    size = response.headers.get("Content-Range", response.headers.get("Content-Length", "")).rpartition("/")[2]
    return int(size) if size.isdigit() else None


def version_of(response: Any) -> dict[str, Any]:
    return {"size": size_of(response), "stamp": response.headers.get("ETag") or response.headers.get("Last-Modified")}


def refresh(url: str, fetch: Callable[[], None], is_cached: bool) -> None:
    """Calls `fetch`, which brings the cache up to date. If that fails, as it does offline, the cache serves."""
    host = urllib.parse.urlparse(url).netloc
    if is_cached and time.monotonic() - _silent_since.get(host, -SILENCE) < SILENCE:
        return
    try:
        network.retried(fetch, url, stop=tenacity.stop_after_attempt(2 if is_cached else network.TRIES))
    except OSError as error:
        if not network.is_transient(error) and network.response_of(error) is None:
            raise  # the disk
        if not is_cached:
            raise UnreachableError(url, error) from error
        if network.response_of(error) is None:
            _silent_since[host] = time.monotonic()
        warn(f"{url} cannot be checked ({first_line(error)}), so the cached copy is used")


def download(url: str, cache: Path) -> Path:
    """The cached copy, fetched again if the server's file has changed. Its mtime changes only with its content."""
    path = cache_path(url, cache)
    record = path.with_name(".downloaded")
    known = json.loads(record.read_bytes()) if record.exists() else {}
    is_cached = path.exists() and known.get("bytes") in (None, path.stat().st_size)

    def fetch() -> None:
        with get(url, {}) as response:
            version = version_of(response)
            if is_cached and version["stamp"] and version == known.get("version"):
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as aside:
                with aside.open("wb") as file:
                    file.writelines(response.iter_content(CHUNK))
                if is_cached and filecmp.cmp(path, aside, shallow=False):
                    shutil.copystat(path, aside)
        write_text(record, json.dumps({"version": version, "bytes": path.stat().st_size}))

    refresh(url, fetch, is_cached)
    return path


def version(url: str, cache: Path) -> dict[str, Any]:
    """The size and ETag of a file that is streamed, or the last that were seen."""
    record = cache_path(url, cache).with_name(".streamed")

    def fetch() -> None:
        with get_range(url, 0, 1, {}) as response:  # a signed URL allows no HEAD
            seen = json.dumps(version_of(response))
        if not record.exists() or record.read_text(encoding="utf-8") != seen:  # a filled cache may be read-only
            record.parent.mkdir(parents=True, exist_ok=True)
            write_text(record, seen)

    refresh(url, fetch, record.exists())
    return json.loads(record.read_bytes())


@dataclasses.dataclass
class RemoteFile:
    """What the readers take in place of a Path. A failure is a ConnectionError, which the stream retries."""

    url: str
    label: str  # its name in messages
    fetch_whole: Callable[[], Path]
    streamed: bool
    headers: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return self.label

    @property
    def name(self) -> str:
        return file_name(self.url)

    @functools.cached_property
    def copy(self) -> Path:
        return self.fetch_whole()

    @functools.cached_property
    def size(self) -> int | None:
        """None if the server sends only whole files."""
        try:
            with get_range(self.url, 0, 1, self.headers) as response:
                return size_of(response) if response.status_code == 206 else None
        except OSError as error:
            raise ConnectionError(first_line(error)) from error

    def read_range(self, start: int, stop: int) -> bytes:
        try:
            with get_range(self.url, start, stop, self.headers) as response:
                if response.status_code == 206 and size_of(response) != self.size:
                    raise UserError(f"{self} has changed while it was being read. Restore it, and resume")
                if response.status_code != 206 or len(response.content) != stop - start:
                    raise ConnectionError("the server did not send the range that was asked for")
                return response.content
        except OSError as error:
            raise ConnectionError(first_line(error)) from error

    def open(self, mode: str) -> Any:
        if not self.streamed or not self.size:
            return self.copy.open("rb")
        from fsspec.spec import AbstractBufferedFile

        # Each block is a request of its own: a connection that idled while a model trains would be closed.
        class Ranges(AbstractBufferedFile):
            def _fetch_range(_, start: int, end: int) -> bytes:
                return self.read_range(start, min(end, self.size or 0))

        block = PARQUET_BLOCK_BYTES if suffix(self) == ".parquet" else BLOCK_BYTES
        return io.BufferedReader(Ranges(None, self.label, block_size=block, size=self.size))
