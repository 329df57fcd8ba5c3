"""Finds the items of a benchmark that occur in the training text, by word 13-grams as in the GPT-3 paper.

The benchmark's n-grams are kept as hashes and the training text is streamed, so memory use depends only on the size of
the benchmark.
"""

import functools
import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from config import Config, Source
from flatlm.common.console import table
from flatlm.common.errors import UserError
from flatlm.dataset import held_out
from flatlm.dataset.documents import make_encoder
from flatlm.dataset.vocabulary import records_of
from flatlm.posttrain.chat import formats
from flatlm.sources import sources
from flatlm.sources.readers import NoHeaderError
from flatlm.sources.records import Record, names_any, numbered

WORDS = 13
FEW_WORDS = 8  # a shorter field would match by chance, so it is sought only if its item has no longer one
BATCH = 2**19  # characters that are searched together
CARRIED = 2**10  # This many characters are repeated in the next batch, so that no n-gram is lost at the boundary.
BETWEEN_DOCUMENTS = " \U000e0001 "  # a word that no text has
SEPARATOR, LETTER, WORD, UNSPACED = 0, 1, 2, 3  # what a character is
IDEOGRAPHS = [(0x3040, 0x312F), (0x3400, 0x9FFF), (0xA000, 0xA48F)]  # with kana, Bopomofo and Yi: each counts as a word
# Alphabets without spaces between words: Thai and Lao, Burmese, Khmer, the Tai scripts, Balinese and Javanese.
UNSPACED_ALPHABETS = [(0xE00, 0xEFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x1950, 0x1B7F), (0xA980, 0xAADF)]
LETTERS_PER_WORD = 4  # in the alphabets without spaces


@functools.cache
def character_kinds() -> np.ndarray:
    kinds = np.full(0x110000, WORD, np.uint8)  # the higher planes hold little but ideographs
    kinds[:0x20000] = [LETTER if unicodedata.category(chr(code))[0] in "LNM" else SEPARATOR for code in range(0x20000)]
    for kind, ranges in ((WORD, IDEOGRAPHS), (UNSPACED, UNSPACED_ALPHABETS)):
        for first, last in ranges:
            kinds[first : last + 1] *= kind
    return kinds


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


class Words:
    """A folded text, ready to give the hash of each run of words. Only their letters count.

    In an alphabet without spaces, each letter is a unit of its own, and `units_per_word` of them stand for a word.
    """

    def __init__(self, text: str) -> None:
        codes = np.frombuffer(text.encode("utf-32-le", errors="replace"), np.uint32)
        kinds = character_kinds()[codes]
        is_start = (kinds >= WORD) | ((kinds == LETTER) & (np.append(np.uint8(SEPARATOR), kinds[:-1]) != LETTER))
        self.units_per_word = LETTERS_PER_WORD if 2 * (kinds == UNSPACED).sum() > is_start.sum() else 1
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
    ngrams: np.ndarray  # the hashes to search for
    sizes: set[int]  # their numbers of words


class AnyName(set[str]):
    """As the wanted columns of a table, this makes its first row the header, whatever the names are."""

    def __contains__(self, name: object) -> bool:
        return bool(name)


def texts_in(value: Any) -> Iterator[str]:
    """Yield every text in a row, except system prompts and the roles of messages."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        yield from itertools.chain.from_iterable(map(texts_in, value))
    elif isinstance(value, dict):
        fields = {name.strip().lower(): field for name, field in value.items()}
        is_message = "content" in fields or "value" in fields
        if not is_message or fields.pop("role" if "role" in fields else "from", None) not in ("system", "developer"):
            yield from texts_in([field for name, field in fields.items() if name not in formats.SYSTEMS])


def read_rows(path: str, config: Config) -> list[Record]:
    [source] = sources.complete([Source(path)], config.data)
    known, cache = {*formats.COLUMNS, str(source.text_field).lower()}, sources.cache_folder(config.data)
    try:
        records = list(sources.read_records(source, known, cache))
    except NoHeaderError:
        records = list(sources.read_records(source, AnyName(), cache))
        sentences = [name for record in records[:1] for name in record.fields if len(name.split()) > 3]
        return [Record({"text": sentences}, f"{path}, line 1"), *records] if sentences else records  # it had no header
    if len(records) == 1 and not names_any(records[0].fields, known):  # perhaps a wrapper, as in {"examples": [...]}
        lists = (rows for rows in records[0].fields.values() if rows and isinstance(rows, list))
        if rows := next((rows for rows in lists if all(isinstance(row, dict) for row in rows)), None):
            return list(numbered(rows, path))
    return records


def read_items(path: str, config: Config) -> Iterator[tuple[str, list[str]]]:
    """Yield each item's location and texts. A text file has an item on each line."""
    chunks: list[str] = []
    for record in read_rows(path, config):
        if record.continues:
            chunks += texts_in(record.fields)
        elif chunks:
            lines = "".join(chunks).split("\n")
            yield from ((f"{record.where}, line {number}", [line]) for number, line in enumerate(lines, 1))
            chunks = []
        else:
            yield record.where, list(texts_in(record.fields))


def in_many(parts: list[list[Any]]) -> set[Any]:
    """Return what many items have in common. Such a text is an instruction, and identifies no item."""
    counts = Counter(itertools.chain.from_iterable(map(set, parts)))
    few = max(2 if len(parts) > 3 else 1, len(parts) / 20)  # This many items may be questions about one passage.
    return {part for part, count in counts.items() if count > few}


def as_item(where: str, texts: list[str], whole: Words, shared: set[int]) -> Item:
    """Choose the n-grams to search for. `whole` joins the texts, and `shared` has n-grams that many items have."""
    n, few = WORDS * whole.units_per_word, FEW_WORDS * whole.units_per_word
    hashes = whole.ngrams(n)
    if any(is_shared := [ngram in shared for ngram in hashes.tolist()]):
        is_own = np.convolve(is_shared, np.ones(n)) == 0  # for each word, whether no shared n-gram covers it
        own_words = np.convolve(is_own, np.ones(n), "valid")  # in each n-gram
        hashes = hashes[own_words >= min(few, own_words.max())]
    fields = [Words(folded(text)) for text in texts]
    short = [field for field in fields if min(few, max(map(len, fields))) <= len(field) < n]  # These are matched whole.
    hashes = np.concatenate([hashes, *(field.ngrams(len(field)) for field in short)])
    return Item(where, max(texts, key=len)[:50], hashes, {n, *map(len, short)})


def items_of(path: str, config: Config) -> list[Item]:
    rows = [(where, texts) for where, texts in read_items(path, config) if Words(folded(" ".join(texts)))]
    shared_texts = in_many([texts for _, texts in rows])
    rows = [(where, [text for text in texts if text not in shared_texts] or texts) for where, texts in rows]
    wholes = [Words(folded(" ".join(texts))) for _, texts in rows]
    shared = in_many([whole.ngrams(WORDS * whole.units_per_word).tolist() for whole in wholes])
    return [as_item(*row, whole, shared) for row, whole in zip(rows, wholes, strict=True) if whole]


def training_batches(config: Config) -> Iterator[tuple[str, list[tuple[int, str]]]]:
    """Yield the training text, folded, in batches. Each comes with the offset and the location of its documents."""
    texts: list[str] = []
    starts: list[tuple[int, str]] = []
    length = 0
    for source in sources.training_sources(config.data):
        for piece in make_encoder(source, config).vocabulary_pieces(records_of(source, config)):
            starts.append((length, piece.where))
            texts.append(folded(piece.ids.tobytes().decode()) + (BETWEEN_DOCUMENTS if piece.key else ""))
            length += len(texts[-1])
            if length > BATCH:
                yield (text := "".join(texts)), starts
                texts, starts, length = [text[-CARRIED:]], [(0, piece.where)], CARRIED
    yield "".join(texts), starts


def find_overlap(path: str, config: Config) -> tuple[list[tuple[Item, float, str]], int]:
    """Return the items that were found, each with the share of its n-grams and a document, and the count of all."""
    if not (items := items_of(path, config)):
        raise UserError(f"--overlap: {path} holds no text to search for. Check the file")
    sought = held_out.HashSet(np.concatenate([item.ngrams for item in items]))
    sizes = {n for item in items for n in item.sizes}
    documents: dict[int, str] = {}  # for each n-gram that was found, the first document that has it
    with tqdm(desc="searching", unit=" characters", unit_scale=True, disable=None, leave=False) as bar:
        for text, starts in training_batches(config):
            words, offsets = Words(text), np.array([offset for offset, _ in starts])
            for hashes in map(words.ngrams, sizes):
                hits = sought.positions_in(hashes)
                ngrams, first = np.unique(hashes[hits], return_index=True)
                holders = offsets.searchsorted(words.places[hits[first]], side="right") - 1
                for ngram, holder in zip(ngrams.tolist(), holders, strict=True):
                    documents.setdefault(ngram, starts[holder][1])
            bar.update(len(text))
    seen = [(item, [documents[ngram] for ngram in item.ngrams.tolist() if ngram in documents]) for item in items]
    return [(item, len(places) / len(item.ngrams), places[0]) for item, places in seen if places], len(items)


def overlap_report(path: str, config: Config) -> str:
    found, count = find_overlap(path, config)
    rows = [[item.where, f"{share:.0%}", document, repr(item.start)] for item, share, document in found]
    listing = [table([["item", "found", "in", ""], *rows])] if rows else []
    return "\n".join([*listing, f"{len(found):,} of {count:,} items are in the training text, in whole or in part"])
