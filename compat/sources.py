from collections.abc import Iterator
from pathlib import Path

from _moved import moved, old_arguments
from flatlm.text import folders, sources

moved(__name__, "flatlm.text.sources", "flatlm.text.folders", place="kind_of", read_rows="read_records", Row="Record")
numbered = old_arguments(sources.numbered, rows="records")


def walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    return map(Path, folders.walk(str(folder), set(map(str, seen))))
