"""A source to records, wherever it lives: files, folders, globs, URLs, saved or hub datasets, and built-in data."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import sys
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

from config import DataConfig, Source, source_names
from flatlm.common.console import warn
from flatlm.common.errors import UserError, redact, suggest
from flatlm.common.textfiles import File, Note
from flatlm.sources import folders, hub_datasets, old_folders, urls
from flatlm.sources.builtin_data import BUILTIN
from flatlm.sources.folders import ALL, TOKEN_FILES
from flatlm.sources.hub_datasets import Shard
from flatlm.sources.readers import READERS, ROW_FILES, Reader, read_file, refuse_unstreamable, suffix
from flatlm.sources.records import CompletedSource, Record, numbered
from flatlm.sources.urls import is_url

NOT_CONTENT = ("name", "keys", "weight", "too_long", "max_dropped")  # keys of a source that do not change its records


def ignore(note: str) -> None:
    pass


def paths(source: Source) -> list[str]:
    return [source.path] if isinstance(source.path, str) else source.path


def complete(sources: list[Source], data: DataConfig, key: str = "data.path") -> list[Source]:
    """Fill in what each source leaves to the data section, and give each a name of its own. `key` holds them."""
    completed: list[Source] = []
    for name, source in zip(source_names(sources), sources, strict=True):
        encoding = source.encoding or data.encoding
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise UserError(f"there is no encoding {encoding}. Use a name such as cp1251, latin-1 or gbk") from None
        filled: dict[str, Any] = {
            "name": name,
            "encoding": encoding,
            "text_field": source.text_field or data.text_field,
            "columns": data.columns if source.columns is None else source.columns,
            "odd_files": source.odd_files or data.odd_files,
            "row_rules": data.row_rules,
        }
        own = [setting for setting, value in vars(source).items() if value is not None]
        filled["keys"] = {s: f"{key}.{name}.{s}" for s in own} if key.endswith("sources") else {"path": key}
        if data.folder_split and not source.split and any(map(is_divisible, paths(source))):
            filled["split"] = data.folder_split
        completed.append(CompletedSource(**vars(source) | filled))
    return completed


def is_divisible(path: str) -> bool:
    """Whether it is a folder or a glob. It need not exist: a stored run's config is also read on other machines."""
    local = Path(path).expanduser()
    return not is_url(path) and (local.is_dir() or (folders.is_glob(path) and not local.is_file()))


def folder_rules(source: Source) -> ModuleType:
    return old_folders if isinstance(source, CompletedSource) and source.row_rules < 3 else folders


def named_splits(path: str, source: Source) -> set[str]:
    return folder_rules(source).named_splits(Path(path).expanduser(), source) if is_divisible(path) else set()


def configured(data: DataConfig) -> list[Source]:
    return [Source(data.path)] if data.path else data.sources or []


def training_sources(data: DataConfig) -> list[Source]:
    return complete(configured(data), data, "data.path" if data.path else "data.sources")


def folder_parts(data: DataConfig, split: str) -> list[Source]:
    """That split of each training folder which has one, under the training source's name."""
    parts = []
    for given, source in zip(configured(data), training_sources(data), strict=True):
        is_for_training = not given.split and data.folder_split in (None, "train")
        if is_for_training and (having := [path for path in paths(source) if split in named_splits(path, source)]):
            parts.append(dataclasses.replace(source, path=having, split=split, streaming=False))
    return parts


def held_out_sources(given: list[Source], data: DataConfig, split: str, key: str = "data.val_path") -> list[Source]:
    """Of a hub dataset, or a folder that is divided into splits, that split is meant."""
    folder_split = ALL if data.folder_split == ALL else None
    found = []
    for source in complete(given, dataclasses.replace(data, folder_split=folder_split), key):
        is_divided = any(named_splits(path, source) for path in paths(source))
        own_split = source.split or (split if is_divided else None)
        if not own_split and data.row_rules > 1 and any(map(is_hub_name, paths(source))):
            own_split = split + hub_datasets.OR_ONLY
        found.append(dataclasses.replace(source, split=own_split, streaming=False))
    return found


def validation_sources(data: DataConfig) -> list[Source]:
    if given := [Source(data.val_path)] if data.val_path else data.val_sources:
        return held_out_sources(given, data, "validation", "data.val_path" if data.val_path else "data.val_sources")
    return folder_parts(data, "validation") if data.val_fraction else []


def test_sources(data: DataConfig) -> list[Source]:
    if data.test_path:
        return held_out_sources([Source(data.test_path)], data, "test", "data.test_path")
    return [] if data.test_fraction else folder_parts(data, "test")


def val_fraction(source: Source, data: DataConfig) -> float:
    """A folder that has a validation split gives up no fraction besides."""
    if not data.val_fraction or not any(map(is_divisible, paths(source))):
        return data.val_fraction or 0
    return 0 if source.name in [part.name for part in folder_parts(data, "validation")] else data.val_fraction


def cache_folder(data: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "flatlm")
    return Path(data.cache_dir or os.environ.get("FLATLM_CACHE") or default).expanduser()


def is_hub_name(path: str) -> bool:
    local = Path(path)
    is_file_name = suffix(local) in (*READERS, *ROW_FILES, *TOKEN_FILES)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", path)) and not is_file_name and not local.parent.is_dir()


def kind_of(path: str) -> str:
    """Which of builtin, url, local or hub a path is. One that can be none of them is an error."""
    local = Path(path).expanduser()
    if path.startswith("builtin:"):
        if path.removeprefix("builtin:") not in BUILTIN:
            raise UserError(f"there is no {path}. {suggest(path, [f'builtin:{name}' for name in BUILTIN])}")
        return "builtin"
    if is_url(path):
        return "url"
    if local.exists() or any(folders.matches(str(local))):
        return "local"
    if is_hub_name(path):
        return "hub"
    beside = map(str, local.parent.iterdir()) if local.parent.is_dir() else []
    raise UserError(f"there is no file or folder {path}. {suggest(path, beside) or 'Check the path.'}")


def of_kind(source: Source, kind: str) -> list[str]:
    return [path for path in paths(source) if kind_of(path) == kind]


def local_paths(source: Source) -> list[Path]:
    return [Path(path).expanduser() for path in of_kind(source, "local")]


def local_files(source: Source, text_counts: bool, note: Note) -> Iterator[tuple[Path, Reader | None]]:
    for path in local_paths(source):
        files = {path: None} if path.is_file() else folder_rules(source).data_files(path, source, text_counts, note)
        yield from ((Path(file), reader) for file, reader in files.items())


def all_files(source: Source, cache: Path, text_counts: bool, note: Note = ignore) -> list[Path]:
    downloads = [urls.download(url, cache) for url in of_kind(source, "url")]
    return downloads + [file for file, _ in local_files(source, text_counts, note)]


def file_stats(source: Source) -> dict[str, os.stat_result]:
    """Of each local file that may be data. None is opened, so a launch is quick however many there are."""
    stats = {}
    for path in local_paths(source):
        for file in [str(path)] if path.is_file() else folder_rules(source).list_files(path, source.split):
            with contextlib.suppress(FileNotFoundError):  # a broken link
                stats[file] = os.stat(file)
    return stats


def fingerprint(source: Source, text_counts: bool, cache: Path) -> dict[str, Any]:
    """What changes when the source's records may have, found without reading them.

    Its `extent` is the part that stays the same when the files are moved or copied.
    """

    def url_version(url: str) -> dict[str, Any]:
        if source.streaming:
            return urls.version(url, cache)
        stat = urls.download(url, cache).stat()
        return {"size": stat.st_size, "stamp": stat.st_mtime_ns}

    with ThreadPoolExecutor(8) as threads:
        versions = list(threads.map(url_version, of_kind(source, "url")))
    stats = file_stats(source)
    commits = [hub_datasets.commit_of(name, source) for name in of_kind(source, "hub")]
    return {
        "settings": {key: value for key, value in dataclasses.asdict(source).items() if key not in NOT_CONTENT},
        "text_counts": text_counts,
        "python": sys.version if "builtin:python" in paths(source) else None,
        "roots": [str(path.resolve()) for path in local_paths(source)],
        "files": [(file, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats.items()],
        "urls": versions,
        "extent": [[version["size"] for version in versions], [stat.st_size for stat in stats.values()], commits],
    }


def shards(source: Source, wanted: Collection[str], cache: Path, note: Note, keep_broken: bool) -> list[Shard]:
    """Each of the source's files, as a function from a record's number to the records from there on."""

    def builtin(name: str, start: int) -> Iterator[Record]:
        rows = BUILTIN[name.removeprefix("builtin:")](source.split or "train")
        return numbered(itertools.islice(rows, start, None), name, start)

    def local(file: Path, reader: Reader | None) -> Shard:
        if not file.stat().st_size:  # it stays a shard, so that the others keep their order
            if suffix(file) in ROW_FILES:
                note(f"{file} is empty")
            return lambda start: iter(())
        refuse_unstreamable(file, source, wanted)  # now, and not when the run reaches it
        return functools.partial(read_file, file, source, wanted, keep_broken, reader=reader)

    files: list[File] = [
        urls.RemoteFile(url, redact(url), functools.partial(urls.download, url, cache), source.streaming)
        for url in of_kind(source, "url")
    ]
    found: list[Shard] = [functools.partial(read_file, file, source, wanted, keep_broken) for file in files]
    found += itertools.starmap(local, local_files(source, str(source.text_field).lower() in wanted, note))
    found += [functools.partial(builtin, name) for name in of_kind(source, "builtin")]
    for name in of_kind(source, "hub"):
        found += hub_datasets.shards(name, source, wanted, cache, keep_broken)
    return found


def read_records(
    source: Source, wanted: Collection[str], cache: Path, note: Note = warn, keep_broken: bool = False
) -> Iterator[Record]:
    """With `keep_broken`, a row that cannot be parsed is a record with a `problem`, and not an error."""
    for shard in shards(source, wanted, cache, note, keep_broken):
        yield from shard(0)
