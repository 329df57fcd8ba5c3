"""The token cache: tokenized documents on disk, memory-mapped so that a corpus of any size opens at once.

Tokens are stored in the order in which they were read. An index lists the documents sorted by a hash of their content,
and a corpus is the documents concatenated in that order. So neither the order of the documents nor the train/validation
split depends on how the records were spread over files.
"""

import array
import contextlib
import dataclasses
import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from flatlm.common import files
from flatlm.common.console import is_heard, say, warn
from flatlm.common.files import locked

VERSION = 5  # part of every cache key. Increase it when a code change alters the tokens
SIZES = ".sizes"  # the file that lists the sizes of a cache entry's other files
INDEX = ("offsets", "ends", "sizes", "keys", "fingerprints", "note_offsets", "note_lengths")  # one file each

Index = dict[str, np.ndarray]


class Piece(NamedTuple):
    """A document, or part of a long one. Only a document's last piece has `key` and the fields after it."""

    ids: np.ndarray
    size: int  # bytes of text
    key: bytes | None  # a content hash. It decides order and split, so file names and encodings do not affect them
    fingerprint: bytes = b""  # a hash of the content without whitespace, used to find duplicates
    where: str = ""  # the document's file, and its line or table row
    flags: np.ndarray | None = None
    note: bytes = b""  # JSON: a group's rewards, a label, a margin, or a prompt's other columns


def as_number(key: bytes) -> int:
    return int.from_bytes(key, "big") >> 1


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A source's documents, concatenated in index order. `start` and `stop` select a range of token positions."""

    folder: Path
    tokens: np.ndarray
    flags: np.ndarray  # one byte per token (see examples.py); empty for plain text
    notes: np.ndarray  # for each document: its JSON note, a newline, then its offset and its file and line
    metadata: dict[str, Any]  # a digest of the content, and the result of Tally.metadata
    start: int
    stop: int
    # The index, with one entry per document:
    offsets: np.ndarray  # the document's start in `tokens`
    ends: np.ndarray  # the document's end position in the corpus
    sizes: np.ndarray  # cumulative bytes of text, including this document
    keys: np.ndarray
    fingerprints: np.ndarray
    note_offsets: np.ndarray
    note_lengths: np.ndarray

    def __len__(self) -> int:
        return self.stop - self.start

    def document_at(self, position: int) -> int:
        return int(self.ends.searchsorted(position, side="right"))

    def documents(self) -> range:
        return range(self.document_at(self.start), self.document_at(self.stop - 1) + 1) if len(self) else range(0)

    def begin(self, document: int) -> int:
        return int(self.ends[document - 1]) if document else 0

    def span(self, document: int) -> tuple[int, int]:
        return max(self.begin(document), self.start), min(int(self.ends[document]), self.stop)

    def offset(self, document: int, position: int) -> int:
        """Convert a corpus position inside `document` to an index into `tokens`."""
        return int(self.offsets[document]) + position - self.begin(document)

    def document(self, document: int) -> np.ndarray:
        """Return a document's tokens, as a view of the memory-mapped file."""
        start, stop = self.span(document)
        return self.tokens[self.offset(document, start) : self.offset(document, stop)]

    def read(self, start: int, stop: int, values: np.ndarray | None = None) -> np.ndarray:
        values = self.tokens if values is None else values
        document = self.document_at(start)
        parts = []
        while start < stop:
            at = self.offset(document, start)
            count = min(int(self.ends[document]), stop) - start
            parts.append(values[at : at + count])
            start += count
            document += 1
        return np.concatenate(parts)

    def note_lines(self, document: int) -> list[bytes]:
        start = self.note_offsets[document]
        return self.notes[start : start + self.note_lengths[document]].tobytes().split(b"\n", 1)

    def note(self, document: int) -> dict[str, Any]:
        return json.loads(self.note_lines(document)[0] or "{}")

    def place(self, document: int) -> tuple[str, int]:
        """Return a document's file and line, and its offset in `tokens` before any held-out passage was removed."""
        offset, _, where = self.note_lines(document)[1].decode().partition(" ")
        return where, int(offset)


def write_corpus(
    folder: Path, pieces: Iterable[Piece], vocab_size: int, metadata: Callable, label: str = "", sort: bool = True
) -> None:
    """Write the pieces and `metadata()` to `folder`. `label` shows a progress bar; `sort` orders the index by key."""
    dtype = np.dtype(np.uint16 if vocab_size <= 2**16 else np.uint32)
    entries = array.array("q")
    offset = length = size = 0
    checksum = hashlib.blake2b(digest_size=7)
    content = 0  # a sum over documents, so that it does not depend on their order
    quiet = None if label and is_heard() else True
    with (
        open(folder / "tokens", "wb") as tokens,
        open(folder / "flags", "wb") as flags,
        open(folder / "notes", "wb") as notes,
        tqdm(desc=f"tokenizing {label}", unit=" tokens", unit_scale=True, disable=quiet, leave=False) as bar,
    ):
        for piece in pieces:
            parts = piece.ids.astype(dtype).tobytes(), b"" if piece.flags is None else piece.flags.tobytes(), piece.note
            for file, part in zip((tokens, flags, notes), parts, strict=True):
                file.write(part)
                checksum.update(part)
            length += len(piece.ids)
            size += piece.size
            if piece.key:
                note_length = len(piece.note) + notes.write(f"\n{offset} {piece.where}".encode(errors="replace"))
                entries.extend([length, size, as_number(piece.key), as_number(piece.fingerprint), note_length])
                content += int.from_bytes(checksum.digest(), "big")
                offset += length
                length = size = 0
                checksum = hashlib.blake2b(digest_size=7)
            bar.update(len(piece.ids))

    columns = np.frombuffer(entries, np.int64).reshape(-1, 5).T
    index = dict(zip(("lengths", "sizes", "keys", "fingerprints", "note_lengths"), columns, strict=True))
    index["offsets"] = index["lengths"].cumsum() - index["lengths"]
    index["note_offsets"] = index["note_lengths"].cumsum() - index["note_lengths"]
    order = index["keys"].argsort(kind="stable") if sort else np.arange(len(index["keys"]))
    chunks = np.array_split(order, len(order) // 2**20 + 1)
    write_index(folder, ({name: column[chunk] for name, column in index.items()} for chunk in chunks))
    stored = metadata() | {"dtype": dtype.name, "digest": f"{content:x}"}
    (folder / "facts.json").write_text(json.dumps(stored), encoding="utf-8")


def write_index(folder: Path, chunks: Iterable[Index]) -> None:
    """Write the index files, converting the per-document `lengths` and `sizes` to cumulative sums."""
    end = size = 0
    with contextlib.ExitStack() as stack:
        columns = {name: stack.enter_context(open(folder / name, "wb")) for name in INDEX}
        for chunk in chunks:
            sums = {"ends": end + chunk["lengths"].cumsum(), "sizes": size + chunk["sizes"].cumsum()}
            end, size = end + chunk["lengths"].sum(), size + chunk["sizes"].sum()
            for name, file in columns.items():
                file.write((chunk | sums)[name].tobytes())


def mapped(path: Path, dtype: Any) -> np.ndarray:
    return np.memmap(path, dtype, "r").view(np.ndarray) if path.stat().st_size else np.empty(0, dtype)


def open_index(folder: Path) -> Index:
    return {name: mapped(folder / name, np.int64) for name in INDEX}


def open_corpus(folder: Path, eos: int | None = None) -> Corpus:
    """Memory-map a corpus. If it is a single plain text document, drop its final `eos`, which separates nothing."""
    metadata = json.loads((folder / "facts.json").read_bytes())
    tokens = mapped(folder / "tokens", metadata["dtype"])
    flags = mapped(folder / "flags", np.uint8)
    index = open_index(folder)
    stop = len(tokens) - int(len(index["ends"]) == 1 and not len(flags) and tokens[-1] == eos)
    return Corpus(folder, tokens, flags, mapped(folder / "notes", np.uint8), metadata, 0, stop, **index)


def file_sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if not path.name.startswith(".")}


def is_whole(folder: Path) -> bool:
    """Return True if a cache entry has all its files at their recorded sizes.

    Entries are written atomically, but an interrupted copy or clean-up can still damage one.
    """
    try:
        return json.loads((folder / SIZES).read_bytes()).items() <= file_sizes(folder).items()
    except (OSError, ValueError):
        return False


def entry(folder: Path, build: Callable[[Path], object]) -> Path:
    """Return the cache entry `folder`, building it if it is missing or damaged. Only one process builds at a time."""
    if is_whole(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        lock = folder.with_name(f"{folder.name}.lock")
        try:
            stack.enter_context(locked(lock, wait=False))
        except TimeoutError:
            say(f"waiting for another process to build {folder}", error=True)
            stack.enter_context(locked(lock, wait=True))
        if is_whole(folder):
            return folder
        if folder.exists():
            warn(f"the cache entry {folder} is damaged, so it is built again")
        for leftover in folder.parent.glob(f".{folder.name}.*.partial"):  # left by a job that was killed
            files.remove(leftover)
        with files.atomic_write(folder, durable=True) as partial:
            partial.mkdir()
            build(partial)
            (partial / SIZES).write_text(json.dumps(file_sizes(partial)), encoding="utf-8")
    return folder


@contextlib.contextmanager
def entry_or_temporary(folder: Path | None, build: Callable[[Path], object]) -> Iterator[Path]:
    """Yield the cache entry, or a temporary folder if `folder` is None. Mapped files stay readable after exit."""
    if folder:
        yield entry(folder, build)
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        build(Path(name))
        yield Path(name)
