from typing import NamedTuple

from _moved import adapt_methods, moved
from flatlm.text.streams import BlockStart, Stream

moved(__name__, "flatlm.text.streams")
adapt_methods(Stream, "block write_block fetch read_into", place="start", rows="records")
BlockStart.row = BlockStart.record  # type: ignore[attr-defined,misc]


class Place(NamedTuple):
    epoch: int = 0
    shard: int = 0
    row: int = 0

    @property
    def record(self) -> int:
        return self.row
