"""Choose which files of a folder or glob to read. There are two rules.

1. A file belongs to a split if its whole name or its top folder is the split's name, as in `valid.txt` or `test/`. A
file of records (JSON, CSV, Parquet and so on) may also use the hub's patterns, as in `data/train-00000.parquet`.

2. A folder holds one kind of data: documents, records or token ids. If it holds several kinds, the error message gives
a glob for each.

Every launch lists the files, so listing uses only their names, as strings. Files are opened only to build a new cache.
The split names are those of `datasets.data_files.get_data_patterns`. We do not call that function: it accepts no glob,
walks the folder once for each of a hundred patterns, and silently omits files with no split in their name.
"""

import glob
import itertools
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from flatlm.common.errors import UserError
from flatlm.common.files import is_glob, matches
from flatlm.common.textfiles import CHUNK, Note, text_head
from flatlm.sources.readers import COMPRESSED, JSON_START, NOTEBOOK, READERS, ROW_FILES, TOKEN_FILES, read_json, suffix
from flatlm.sources.records import ALL, CompletedSource, key_of, listed, names_any, setting

Splits = dict[str | None, list[str]]  # files by split name; None holds the files that are named for no split

DOCUMENTS, ROWS, TOKEN_IDS = KINDS = "documents", "records", "token ids"
README, SETTINGS = "readme", "settings"  # Neither decides a folder's kind. A licence counts as a README.
UNREADABLE = "unreadable"  # a format that holds text, but that no reader supports, such as PDF or ZIP

PLAIN_TEXT = (".txt", ".text", ".raw", ".tokens", "")  # unlike train.py or test.md, such a file can be a split
HOLD_TEXT = {*READERS, ".pdf", ".epub", ".doc", ".docx", ".odt", ".pptx", ".xls", ".xlsx", ".ods", ".sqlite", ".avro"}
HOLD_TEXT |= {".orc", ".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4"}
ABOUT = re.compile(r"(readme|licen[cs]e|copying|notice|citation)(\.(md|txt|rst|cff))?|dataset_infos?\.json", re.I)
BACKUP = re.compile(r"(\.(bak|backup|old|orig|tmp|swp)(\.(\d+|gz|zst|xz|bz2))?|~)$", re.I)
CHAT_COLUMNS = ("messages", "conversations", "conversation", "prompt", "instruction", "question", "input", "chosen")
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def walk(folder: str, seen: set[str]) -> Iterator[str]:
    seen.add(os.path.realpath(folder))
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if not entry.is_dir():
            yield entry.path
        elif os.path.realpath(entry.path) not in seen:
            yield from walk(entry.path, seen)


def in_order(files: Iterable[str]) -> list[str]:
    return sorted(files, key=lambda file: file.split(os.sep))


def every_file(path: Path) -> list[str]:
    found = [str(path)] if path.is_dir() else in_order(matches(str(path)))
    files = [file for match in found for file in (walk(match, set()) if os.path.isdir(match) else [match])]
    return list(dict.fromkeys(files))


def root_of(path: Path) -> Path:
    """Return `path` if it is a folder, or else the glob's leading part, before the first wildcard."""
    return path if path.is_dir() else Path(*itertools.takewhile(lambda part: not is_glob(part), path.parts))


def extension(file: str) -> str:
    return suffix(file.rpartition(os.sep)[2])


def is_about(file: str) -> bool:
    return bool(ABOUT.fullmatch(os.path.basename(file)))


def is_named_as_rows(file: str) -> bool:
    """Return True if the extension is that of records or token ids, including shard names like a.jsonl-00001."""
    ending = extension(file).partition("-")[0]
    return ending in ROW_FILES or ending in TOKEN_FILES


def split_name(word: str) -> str:
    return SPLITS.get(word.lower(), word.lower())


def split_word(asked: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({re.escape(asked.lower())}|{'|'.join(SPLITS)})(?:set)?(?![a-z])")


def named_for(names: list[str], word: re.Pattern[str]) -> str | None:
    """Return the split named in a path's parts, `names`. The file name has priority, then the innermost folder."""
    return next((split_name(found[1]) for found in map(word.search, reversed(names)) if found), None)


def saved_splits(path: Path) -> Splits:
    """Return the files of a dataset written by `datasets`' save_to_disk, by split, or {} for any other path."""
    if (path / "dataset_dict.json").exists():
        folders = sorted(folder for folder in path.iterdir() if folder.is_dir())
        return {split_name(folder.name): list(map(str, sorted(folder.glob("*.arrow")))) for folder in folders}
    files = sorted(path.glob("*.arrow")) if (path / "dataset_info.json").exists() else []
    return {None: list(map(str, files))} if files else {}


def outweigh_the_rest(texts: set[str], files: list[str]) -> bool:
    """Return True if `texts` exceed the other documents in size, as a corpus does and requirements.txt does not."""
    others = (file for file in files if not (file in texts or is_about(file) or is_named_as_rows(file)))
    sizes = (os.path.getsize(file) for file in others if os.path.isfile(file) and text_head(Path(file)) is not None)
    own = sum(os.path.getsize(file) for file in texts if os.path.isfile(file))
    return all(total < own for total in itertools.accumulate(sizes))


def by_split(path: Path, asked: str | None) -> Splits:
    """Group the files by the split that they are named for. Backup files are skipped, unless there are no others."""
    if saved := saved_splits(path):
        return {None: list(itertools.chain(*saved.values()))} if asked == ALL else saved
    files = every_file(path)
    if asked == ALL:
        return {None: files}
    files = [file for file in files if not BACKUP.search(file)] or files
    root = f"{root_of(path)}{os.sep}"
    names = {file: file.removeprefix(root).lower().split(os.sep) for file in files}
    word = split_word(asked or "train")
    # Names such as wiki.train.raw and wiki.test.raw count as splits only if every plain text file is named for a split.
    texts = {file for file in files if extension(file) in PLAIN_TEXT and not is_about(file)}
    in_texts = {named_for(names[file], word) for file in texts}
    are_splits = "train" in in_texts and None not in in_texts and outweigh_the_rest(texts, files)
    if not are_splits and len(texts) < len(files):  # a script named `dev` among other files is not a split
        texts = {file for file in texts if extension(file)}
    splits: Splits = {}
    for file, (top, *below) in names.items():
        if is_named_as_rows(file) or (file in texts and are_splits):
            name = named_for(names[file], word)
        else:
            whole = word.fullmatch(top if below else top.partition(".")[0] if file in texts else "")
            name = split_name(whole[1]) if whole else None
        splits.setdefault(name, []).append(file)
    return splits


def is_settings(file: str, source: CompletedSource) -> bool:
    """Return True for a small .json file like package.json: one object that is not a record and contains none."""
    if extension(file) != ".json" or os.path.getsize(file) > CHUNK:
        return False
    mapped = re.findall(r"\w+", " ".join(map(str, (source.columns or {}).values())).lower())
    wanted = {str(source.text_field).lower(), *CHAT_COLUMNS, *mapped}
    try:
        records = list(itertools.islice(read_json(Path(file), source, wanted), 2))
    except UserError:  # the error is reported later, if the file is read as records
        return False
    is_object = (text_head(Path(file), source.encoding) or "").lstrip().startswith("{")
    return is_object and len(records) == 1 and not names_any(records[0].fields, wanted)


def kind_of(file: str, source: CompletedSource, text_counts: bool = True) -> str | None:
    """Return the kind of data in a file, or None if it has no text: it is empty, an image, a library or similar."""
    ending = extension(file)
    if not (os.path.isfile(file) and os.path.getsize(file)):
        return None
    if is_about(file) or is_settings(file, source):
        return README if is_about(file) else SETTINGS
    if ending in ROW_FILES or ending in TOKEN_FILES:
        return ROWS if ending in ROW_FILES else TOKEN_IDS
    if (head := text_head(Path(file), source.encoding)) is None:
        return UNREADABLE if ending in HOLD_TEXT else None
    may_be_prose = text_counts and (ending in READERS or source.odd_files == "allow" and not is_named_as_rows(file))
    return ROWS if JSON_START.match(head) and ending != NOTEBOOK and not may_be_prose else DOCUMENTS


def named_splits(path: Path, source: CompletedSource) -> set[str]:
    """Return the names of a folder's or glob's splits, or an empty set if all its data is in one split."""
    splits = by_split(path, None)
    if len(splits) < 2:
        return set()
    for is_candidate in (is_named_as_rows, bool):  # If there are records, a test/ folder of scripts is not a split.
        kinds = {name: (kind_of(file, source) for file in splits[name] if is_candidate(file)) for name in splits}
        if parts := [name for name in splits if any(kind in KINDS for kind in kinds[name])]:
            return {name for name in parts if name and len(parts) > 1}
    return set()


def list_files(path: Path, split: str | None) -> list[str]:
    """List the files that `data_files` may choose from, without opening any."""
    splits = by_split(path, split)
    asked = split_name(split or "train")
    others = {"train", "validation", "test"} - {asked} if asked in splits else set()
    return in_order(file for name, files in splits.items() if name not in others for file in files)


def glob_of(root: Path, files: list[str]) -> str:
    """Return a glob that matches these files' extensions, with [0-9] in place of the digits of shard numbers."""

    def ending(file: str) -> str:
        name = os.path.basename(file)
        start = name.lower().rfind(extension(file))
        pattern = f"*{glob.escape(name[start:])}" if extension(file) else glob.escape(name)
        return re.sub(r"\d{3,}", lambda digits: "[0-9]" * len(digits[0]), re.sub("[{,}]", "?", pattern))

    endings = sorted(set(map(ending, files)))
    return os.path.join(glob.escape(str(root)), "**", endings[0] if len(endings) == 1 else f"{{{','.join(endings)}}}")


def readable(path: Path, source: CompletedSource, by_kind: dict[str | None, list[str]], text_counts: bool) -> set[str]:
    """Return the files to read. A folder must hold one kind of data, but a glob that selects files may mix kinds."""
    root = root_of(path)
    present = {kind: by_kind[kind] for kind in (KINDS if text_counts else [ROWS]) if kind in by_kind}
    if root / "train" in (Path(file).with_suffix("") for file in present.get(TOKEN_IDS, [])):
        return set(present[TOKEN_IDS])  # nanoGPT writes train.bin next to its script and source text
    unreadable = f"neither text nor records: {listed(by_kind.get(UNREADABLE, []))}. Convert or unpack them"
    if len(present) > 1 and path.relative_to(root).as_posix() in (".", "*", "**", "**/*"):
        lines = [f"{path} holds {' and '.join(present)}. Choose which to read:"]
        for kind, files in present.items():
            pattern = glob_of(root, files)
            is_one_of_several = not isinstance(source.path, str) and len(source.path) > 1  # --set would replace all
            advice = shlex.quote(pattern) if is_one_of_several else setting(source, "path", pattern)
            lines.append(f"  the {kind} ({len(files):,} files, such as {files[0]}): {advice}")
        lines += [f"Some other files are {unreadable}"] if UNREADABLE in by_kind else []
        raise UserError("\n".join(lines))
    if UNREADABLE in by_kind and source.odd_files != "allow":
        advice = f"To train without them, set {key_of(source, 'odd_files')}=allow"
        raise UserError(f"{path} holds files that are {unreadable}. {advice}")
    # If there is no other data, read the settings files as records, so that the error names the missing column.
    files = [*itertools.chain(*present.values())] or by_kind.get(SETTINGS, [])
    if not files and not (text_counts and by_kind.keys() == {README}):
        raise UserError(f"{path} has no data files that this objective can read. Check the path, or unpack its files")
    return set(files or by_kind[README])


def splits_to_read(path: Path, source: CompletedSource, present: Splits) -> list[str | None] | None:
    """Choose which of the `present` splits to read. A result of None means all of them."""
    asked, name = source.split, split_name(source.split or "train")
    if present.keys() == {None} and (name in ("train", ALL) or not path.is_dir()):
        return None
    if not asked and not saved_splits(path):
        if len(present) == 1 or not present.keys() & {"validation", "test"}:
            return None
        if None in present and "train" in present:
            raise UserError(
                f"{path} is divided into splits, but {present[None][0]} is in none of them and may hold test data. Set "
                "data.folder_split=train to read only the training split, or data.folder_split=all to read every file"
            )
    if name in present or (name == "train" and None in present):
        return [name if name in present else None]
    key = source.keys.get("split", "data.folder_split")
    advice = " or ".join(f"{key}={own}" for own in sorted({own or "train" for own in present}))
    raise UserError(f"{path} has no split {asked or name}. Give the path of a file, or set {advice}")


def data_files(path: Path, source: CompletedSource, text_counts: bool, note: Note) -> list[str]:
    """Return the files to read. `text_counts` is True if the objective can train on plain text."""
    splits = by_split(path, source.split)
    kinds = {file: kind_of(file, source, text_counts) for file in in_order(itertools.chain(*splits.values()))}
    by_kind: dict[str | None, list[str]] = {}
    for file, kind in kinds.items():
        by_kind.setdefault(kind, []).append(file)
    data = readable(path, source, by_kind, text_counts)
    present = {name: own for name, files in splits.items() if (own := [file for file in files if file in data])}
    found = {file for name in splits_to_read(path, source, present) or splits for file in splits[name]}
    kept = found & data
    if any(kinds[file] == DOCUMENTS and not file.lower().endswith(COMPRESSED) for file in kept):
        kept |= found.intersection(by_kind.get(README, []))

    if (outside := in_order(data - found)) and split_name(source.split or "train") not in ("validation", "test"):
        note(f"{path}: {len(outside):,} files are outside the training split: {listed(outside[:5])}")
    if skipped := [os.path.basename(file) for file in in_order(found - kept) if not is_about(file)]:
        note(f"{path}: skipped {len(skipped):,} files that hold no data for this objective: {listed(skipped[:5])}")
    return in_order(kept)
