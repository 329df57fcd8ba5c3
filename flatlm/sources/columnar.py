"""Reads Parquet and Arrow files from any row on, in memory that does not grow with the file.

They are read on the calling thread. Arrow's dataset scanner, which `datasets` uses, fetches a whole file ahead, in
threads that are still calling into Python when the process exits.
"""

import contextlib
import io
import json
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from flatlm.common.textfiles import File, open_bytes, read_errors
from flatlm.sources.records import Record, numbered

BATCH_ROWS = 256
BUFFER_BYTES = 2**22  # of each column: without a buffer, Arrow holds a whole row group, which can be the whole file
PARQUET, ARROW_FILE = b"PAR1", b"ARROW1"  # how they start


def json_decoder(kind: Any) -> Callable[[Any], Any] | None:
    """Return a function that parses the cells of Arrow's JSON type in a value of this type, if it can hold any.

    `datasets` gives that type to values that differ in shape from row to row, such as messages with tool calls.
    """
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda value: value and json.loads(value, strict=False)
    if pa.types.is_struct(kind):
        if inner := {field.name: decode for field in kind if (decode := json_decoder(field.type))}:
            return lambda value: value and value | {name: decode(value[name]) for name, decode in inner.items()}
    elif hasattr(kind, "value_field") and (decode_item := json_decoder(kind.value_type)):
        return lambda value: value and [decode_item(item) for item in value]
    return None


def batches_of(path: File, start: int, columns: list[str] | None) -> Iterator[Any]:
    """Yield the file's batches. A Parquet row group that ends before row `start` is not fetched: a range stands in."""
    with contextlib.ExitStack() as files:
        file = files.enter_context(path.open("rb"))
        if not (magic := file.peek()[:6]).startswith((PARQUET, ARROW_FILE)):  # an Arrow stream, or a compressed file
            file = files.enter_context(open_bytes(path))
            if (magic := file.peek()[:6]).startswith((PARQUET, ARROW_FILE)):
                file = io.BytesIO(file.read())  # these two are read from their end
        if magic.startswith(ARROW_FILE):
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        elif ".parquet" in path.name.lower():
            parquet = pq.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False)
            for group in range(parquet.num_row_groups):
                size = parquet.metadata.row_group(group).num_rows
                start -= size
                batches = parquet.iter_batches(BATCH_ROWS, [group], columns, use_threads=False)
                yield from batches if start < 0 else [range(size)]
        else:
            yield from pa.ipc.open_stream(file)


def read_columnar(path: File, start: int = 0, columns: Any = None, filters: Any = None) -> Iterator[Record]:
    """Yield the rows from `start` on. `columns` and `filters` are a dataset card's, and `start` counts what passes."""
    passed = 0
    with read_errors(path):
        for batch in batches_of(path, 0, None) if filters else batches_of(path, start, columns):
            if filters:
                batch = batch.filter(pq.filters_to_expression(filters)).select(columns or batch.column_names)
            for at in range(max(0, start - passed), len(batch), BATCH_ROWS):
                rows, decode = batch.slice(at, BATCH_ROWS).to_pylist(), json_decoder(pa.struct(batch.schema))
                yield from numbered(map(decode, rows) if decode else rows, path, passed + at)
            passed += len(batch)
