"""Which of a benchmark's items are in the training text, by word 13-grams as in the GPT-3 paper.

The benchmark's n-grams are hashed, and the training text streams past them, so memory follows the benchmark alone.
"""

import functools
import itertools
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from config import Config, Source
from flatlm.common.console import table
from flatlm.common.errors import UserError
from flatlm.dataset import held_out
from flatlm.dataset.corpora import records_of
from flatlm.dataset.documents import Encoder
from flatlm.posttrain.chat import formats
from flatlm.sources import sources

WORDS = 13
FEW_WORDS = 8  # a shorter field would match by chance, so it is sought only if its item has no longer one
BATCH = 2**19  # characters that are searched together
CARRIED = 2**10  # of them go on into the next batch, so that no n-gram is lost between the two
BETWEEN_DOCUMENTS = " \U000e0001 "  # a word that no text has
SEPARATOR, LETTER, WORD = 0, 1, 2  # what a character is


@functools.cache
def character_kinds() -> np.ndarray:
    kinds = np.full(0x110000, WORD, np.uint8)  # the higher planes hold little but ideographs
    kinds[:0x20000] = [LETTER if unicodedata.category(chr(code))[0] in "LNM" else SEPARATOR for code in range(0x20000)]
    for first, last in ((0x3040, 0x30FF), (0x3400, 0x9FFF)):  # kana and ideographs, which are written without spaces
        kinds[first : last + 1] *= WORD
    return kinds


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


class Words:
    """A folded text, ready to give the hash of each run of words. Only their letters count."""

    def __init__(self, text: str) -> None:
        codes = np.frombuffer(text.encode("utf-32-le", errors="replace"), np.uint32)
        kinds = character_kinds()[codes]
        is_start = (kinds == WORD) | ((kinds == LETTER) & (np.append(np.uint8(SEPARATOR), kinds[:-1]) != LETTER))
        is_kept = kinds != SEPARATOR
        letters = codes[is_kept]
        self.places = np.flatnonzero(is_start)  # of each word, in the text
        starts = np.flatnonzero(is_start[is_kept])  # and in the letters
        self.sums = held_out.prefix_hashes(letters)[np.append(starts, len(letters))]
        self.unshift = held_out.powers(held_out.INVERSE, 1 << len(letters).bit_length())[starts]

    def __len__(self) -> int:
        return len(self.places)

    def ngrams(self, n: int) -> np.ndarray:
        return (self.sums[n:] - self.sums[:-n]) * self.unshift[: max(0, len(self) - n + 1)]


class Item(NamedTuple):
    where: str
    start: str  # of its text
    ngrams: dict[int, np.ndarray]  # by their number of words


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from texts_in([field for name, field in value.items() if name not in ("role", "from")])
    elif isinstance(value, list):
        yield from itertools.chain.from_iterable(map(texts_in, value))


def read_items(path: str, config: Config) -> Iterator[tuple[str, list[str]]]:
    """Each row's place and texts. A text file has an item on each line."""
    [source] = sources.complete([Source(path)], config.data)
    wanted = {*formats.COLUMNS, str(source.text_field).lower()}
    chunks: list[str] = []
    for record in sources.read_records(source, wanted, sources.cache_folder(config.data)):
        if record.continues:
            chunks += texts_in(record.fields)
        elif chunks:
            lines = "".join(chunks).split("\n")
            yield from ((f"{record.where}, line {number}", [line]) for number, line in enumerate(lines, 1))
            chunks = []
        else:
            yield record.where, list(texts_in(record.fields))


def as_item(where: str, texts: list[str]) -> Item | None:
    fields = [Words(folded(text)) for text in texts]
    longest = max(map(len, fields), default=0)
    if not longest:
        return None
    found = {WORDS: [Words(folded(" ".join(texts))).ngrams(WORDS)]}
    for field in fields:
        if min(FEW_WORDS, longest) <= len(field) < WORDS:
            found.setdefault(len(field), []).append(field.ngrams(len(field)))
    return Item(where, max(texts, key=len)[:50], {n: np.concatenate(hashes) for n, hashes in found.items()})


def training_batches(config: Config) -> Iterator[tuple[str, list[tuple[int, str]]]]:
    """Folded text, and where in it each document starts."""
    texts: list[str] = []
    starts: list[tuple[int, str]] = []
    length = 0
    for source in sources.training_sources(config.data):
        for piece in Encoder(source, config).vocabulary_pieces(records_of(source, config)):
            starts.append((length, piece.where))
            texts.append(folded(piece.ids.tobytes().decode()) + (BETWEEN_DOCUMENTS if piece.key else ""))
            length += len(texts[-1])
            if length > BATCH:
                yield (text := "".join(texts)), starts
                texts, starts, length = [text[-CARRIED:]], [(0, piece.where)], CARRIED
    yield "".join(texts), starts


def find_overlap(path: str, config: Config) -> tuple[list[tuple[Item, float, str]], int]:
    """The items that were found, each with the share of its n-grams and the first document; and how many there are."""
    items = [item for where, texts in read_items(path, config) if (item := as_item(where, texts))]
    if not items:
        raise UserError(f"{path} holds no text to look for")
    sought = held_out.HashSet(np.concatenate([hashes for item in items for hashes in item.ngrams.values()]))
    sizes = {n for item in items for n, hashes in item.ngrams.items() if len(hashes)}
    first_seen = np.full(len(sought.hashes), -1)  # for each n-gram, its place in `documents`
    documents: list[str] = []
    with tqdm(desc="searching", unit=" characters", unit_scale=True, disable=None, leave=False) as bar:
        for text, starts in training_batches(config):
            words = Words(text)
            offsets = np.array([offset for offset, _ in starts])
            for n in sizes:
                hashes = words.ngrams(n)
                hits = sought.positions_in(hashes)
                ngrams, first = np.unique(sought.hashes.searchsorted(hashes[hits]), return_index=True)
                is_new = first_seen[ngrams] < 0
                holders = offsets.searchsorted(words.places[hits[first[is_new]]], side="right") - 1
                first_seen[ngrams[is_new]] = len(documents) + np.arange(len(holders))
                documents += [starts[holder][1] for holder in holders]
            bar.update(len(text))

    found = []
    for item in items:
        seen = first_seen[sought.hashes.searchsorted(np.concatenate([*item.ngrams.values()]))]
        if (seen >= 0).any():
            found.append((item, float((seen >= 0).mean()), documents[seen[seen >= 0].min()]))
    return found, len(items)


def overlap_report(path: str, config: Config) -> str:
    found, count = find_overlap(path, config)
    rows = [[item.where, f"{share:.0%}", document, repr(item.start)] for item, share, document in found]
    listing = [table([["item", "found", "first in", ""], *rows])] if rows else []
    return "\n".join([*listing, f"{len(found):,} of {count:,} items are in the training text, in whole or in part"])
