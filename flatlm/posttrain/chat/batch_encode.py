"""Encodes many texts that repeat each other, as the prompts of a chat do: each part once, and on all cores.

A tokenizer finds its added tokens first, and encodes what lies between them separately. So a text can be cut before
a stop token without changing its ids.
"""

import functools
import itertools
import re
from collections.abc import Iterable

from flatlm.tokenizer import Tokenizer


@functools.lru_cache(maxsize=8)
def stop_pattern(tokenizer: Tokenizer, stop_ids: frozenset[int]) -> re.Pattern[str]:
    """Matches the stop tokens that are always recognised, whatever stands before them."""
    added = tokenizer.backend.get_added_tokens_decoder()
    inner_characters = {character for token in added.values() for character in token.content[1:]}
    fussy = [token.content for token in added.values() if token.lstrip or token.single_word]
    stops = [added[i].content for i in stop_ids if i in added and not added[i].normalized]
    stops = [stop for stop in stops if stop[0] not in inner_characters]  # or an earlier token could run into it
    stops = [stop for stop in stops if not any(text.startswith(stop) for text in fussy)]
    return re.compile("|".join(map(re.escape, stops)) or "(?!)")


class Parts:
    """Remembers the ids of every part that it has seen, so make a new one for each batch."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.stops = stop_pattern(tokenizer, frozenset(tokenizer.stop_ids))
        self.ids: dict[str, list[int]] = {}

    def split(self, text: str) -> list[str]:
        cuts = [0, *[stop.start() for stop in self.stops.finditer(text)], len(text)]
        return [text[start:end] for start, end in itertools.pairwise(cuts)]

    def prepare(self, texts: Iterable[str]) -> None:
        if self.tokenizer.kind in ("char", "byte"):  # they use one core anyway, and an error should name its row
            return
        parts = list({part for text in texts for part in self.split(text)})
        self.ids.update(zip(parts, self.tokenizer.merge_all(parts), strict=True))

    def encode_inside(self, text: str) -> list[int]:
        return self.tokenizer.encode_inside(text)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for part in self.split(text):
            if part not in self.ids:
                self.ids[part] = self.tokenizer.encode(part)
            ids += self.ids[part]
        return ids
