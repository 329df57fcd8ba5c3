"""The records of a streamed source's files, from any record on.

`datasets` finds the files and parses most kinds. Parquet is read here, because its scanner fetches a whole file ahead,
in threads that are still calling into Python when the process exits.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from config import Source
from flatlm.text import sources

BATCH_RECORDS = 256
BUFFER_BYTES = 2**22  # of each column: without a buffer, Arrow holds a whole row group, which can be the whole file
READ_AHEAD_BYTES = 2**18  # enough to bring small columns along in one request; more would be fetched twice


class Shards:
    def __init__(self, source: Source) -> None:
        self.builder, split = sources.dataset_builder(source)
        self.dataset = self.builder.as_streaming_dataset(split)
        config = self.builder.config
        # A card's record filter or a sum of splits numbers the records in a way that only `datasets` knows.
        is_plain_parquet = self.builder.name == "parquet" and config.filters is None and split in config.data_files
        self.parquet_files: list[str] = config.data_files[split] if is_plain_parquet else []

    def __len__(self) -> int:
        return self.dataset.num_shards

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for index in range(len(self)):
            yield from self.records(index, 0)

    def records(self, index: int, start: int) -> Iterator[dict[str, Any]]:
        if self.parquet_files:
            return self.parquet_records(self.parquet_files[index], start)
        return itertools.islice(self.dataset.shard(len(self), index), start, None)

    def parquet_records(self, path: str, start: int) -> Iterator[dict[str, Any]]:
        from datasets.table import table_cast

        features = self.dataset.features
        for table in parquet_tables(path, start, self.builder.config.columns):
            columns = features.decode_batch(table_cast(table, features.arrow_schema).to_pydict())
            for values in zip(*columns.values(), strict=True):
                yield dict(zip(columns, values, strict=True))


def parquet_tables(path: str, skip: int, columns: list[str] | None) -> Iterator[Any]:
    """A file in small tables, without its first `skip` records. Row groups that hold only those are not fetched."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from datasets.utils.file_utils import xopen

    with xopen(path, "rb", block_size=READ_AHEAD_BYTES) as file:
        parquet = pq.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False)
        for group in range(parquet.num_row_groups):
            size = parquet.metadata.row_group(group).num_rows
            if skip >= size:
                skip -= size
                continue
            for batch in parquet.iter_batches(BATCH_RECORDS, [group], columns, use_threads=False):
                if skip < len(batch):
                    yield pa.Table.from_batches([batch.slice(skip)])
                skip = max(0, skip - len(batch))
