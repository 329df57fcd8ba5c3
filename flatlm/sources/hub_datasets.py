"""A dataset on the Hugging Face hub, at one commit. `datasets` finds its files, and our readers parse them.

`datasets` would take each file's schema from its first rows, so that a later null or a new key ends a stream, and
it turns a CSV's 007 into 7. It parses only what we cannot: archives, lines of text, or options in a dataset card.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from config import Source
from flatlm.common import hub, network
from flatlm.common.errors import UnreachableError, UserError, first_line
from flatlm.common.files import write_text
from flatlm.sources.columnar import read_columnar
from flatlm.sources.folders import split_name
from flatlm.sources.readers import ROW_FILES, read_file, suffix
from flatlm.sources.records import Record, digest, listed, numbered
from flatlm.sources.urls import RemoteFile

Shard = Callable[[int], Iterator[Record]]  # a file's records, from the given one on

OR_ONLY = "?"  # ends a split that the user did not name: a dataset that has just one split gives that one

# Options of a dataset card that our readers follow, or find out by themselves.
UNDERSTOOD = {"name", "version", "description", "data_dir", "data_files", "features", "columns", "filters", "sep"}


@contextlib.contextmanager
def reaching(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # neither `datasets` nor the hub's client has a common class for its failures
        raise UnreachableError(name, error) from error


def commit_of(name: str, source: Source) -> str:
    with reaching(name):
        return hub.commit_of(name, source.revision, "dataset")


def dataset_builder(name: str, source: Source, folder: Path) -> Any:
    import datasets

    # Left alone it waits for minutes before it reports a failure. The callers do the retrying.
    datasets.config.STREAMING_READ_MAX_RETRIES = datasets.config.STREAMING_OPEN_MAX_RETRIES = 1
    for wait in (name for name in dir(datasets.config) if name.endswith("RETRY_INTERVAL")):
        setattr(datasets.config, wait, 0)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request to another host, which a mirror's users cannot reach
    # After any failure `datasets` returns its newest cached copy, whatever the revision. This cache holds only one.
    options = {"revision": commit_of(name, source), "cache_dir": str(folder / "datasets")}
    return hub.ask(lambda: datasets.load_dataset_builder(name, source.subset, **options), name)


def settled_split(name: str, split: str | None, present: list[str]) -> str | None:
    if not (split and split.endswith(OR_ONLY)):
        return split
    split = split.removesuffix(OR_ONLY)
    fitting = present if len(present) == 1 else [own for own in present if split_name(own) == split]
    if not fitting:
        advice = f"Name one: data.val_sources=[{{path: {name}, split: NAME}}]"
        if split == "test":
            advice = "Give data.test_path a file, or set data.test_fraction"
        raise UserError(f"{name} has no split {split}, only: {listed(present)}. {advice}")
    return split if split in fitting else fitting[0]


def find_files(builder: Any, name: str, source: Source) -> dict[str, Any] | None:
    """The split's files, with the card's columns and filters. None if our readers cannot parse them."""
    config, split = builder.config, source.split or "train"
    if builder.name not in ("parquet", "arrow", "json", "csv") or "[" in split:  # as in train[:10%]
        return None
    defaults = type(config)()
    options = {field.name for field in dataclasses.fields(config)} - UNDERSTOOD
    if any(getattr(config, option) != getattr(defaults, option) for option in options):
        return None
    splits = list(config.data_files) if split == "all" else [part.strip() for part in split.split("+")]
    if not set(splits) <= set(config.data_files):
        raise UserError(f"{name} has no split {split}. Set the source's `split` to one of: {listed(config.data_files)}")
    prefix = f"hf://datasets/{name}@{commit_of(name, source)}/"
    files = [file for part in splits for file in config.data_files[part]]
    if not all(file.startswith(prefix) and suffix(Path(file)) in ROW_FILES for file in files):
        return None
    card = {option: getattr(config, option, None) for option in ("columns", "filters")}
    return {"files": [file.removeprefix(prefix) for file in files], "card": card}


def hub_file(name: str, file: str, source: Source) -> RemoteFile:
    from huggingface_hub import hf_hub_download, hf_hub_url, is_offline_mode
    from huggingface_hub.utils import build_hf_headers

    place: dict[str, Any] = {"repo_type": "dataset", "revision": commit_of(name, source)}

    def download() -> Path:
        with reaching(name):
            return Path(hub.ask(lambda: hf_hub_download(name, file, **place), name))

    streamed = source.streaming and not is_offline_mode()
    return RemoteFile(hf_hub_url(name, file, **place), f"{name}/{file}", download, streamed, build_hf_headers())


def parsed_by_datasets(builder: Any, name: str, source: Source) -> list[Shard]:
    if source.streaming:
        dataset = hub.ask(lambda: builder.as_streaming_dataset(source.split or "train"), name)
    else:
        hub.ask(builder.download_and_prepare, name)
        dataset = builder.as_dataset(source.split or "train")
    count = dataset.num_shards if source.streaming else 1

    def records(index: int, start: int) -> Iterator[Record]:
        where = f"{name}, shard {index}" if count > 1 else name
        try:
            yield from numbered(itertools.islice(dataset.shard(count, index), start, None), where, start)
        except Exception as error:
            if network.is_transient(error):
                raise ConnectionError(first_line(error)) from error
            raise UserError(f"`datasets` cannot read {where} ({first_line(error)}). Check its files") from None

    return [functools.partial(records, index) for index in range(count)]


def shards(name: str, source: Source, wanted: Collection[str], cache: Path, keep_broken: bool) -> list[Shard]:
    folder = cache / "hub" / commit_of(name, source)
    # A commit's list never changes, and a large dataset's takes minutes to fetch.
    stored = folder / f"{digest(source.subset, source.split)}.json"
    if not stored.exists():
        with reaching(name):
            builder = dataset_builder(name, source, folder)
            present = list(map(str, builder.config.data_files))
            source = dataclasses.replace(source, split=settled_split(name, source.split, present))
            if not (listing := find_files(builder, name, source)):
                return parsed_by_datasets(builder, name, source)
        folder.mkdir(parents=True, exist_ok=True)
        write_text(stored, json.dumps(listing))
    listing = json.loads(stored.read_bytes())
    source = dataclasses.replace(source, encoding=None, header=None)  # data.encoding is meant for the user's own files

    def records(file: str, start: int) -> Iterator[Record]:
        if any(listing["card"].values()):
            return read_columnar(hub_file(name, file, source), start, **listing["card"])
        return read_file(hub_file(name, file, source), source, wanted, keep_broken, start)

    return [functools.partial(records, file) for file in listing["files"]]
