"""File utilities: the location of this code, glob matching, atomic writes, and locks between processes."""

import contextlib
import errno
import glob
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from flatlm.common.errors import UserError, redact

PACKAGE = Path(__file__).resolve().parent.parent
# ROOT is the folder that holds train.py: the checkout, or the template folder inside an installed wheel.
ROOT = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parent
LEASE_SECONDS = 30.0
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre mounted without `flock`, and some NFS
BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


@contextlib.contextmanager
def atomic_write(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or folder. It is renamed to `path` on success, and deleted on failure.

    An existing folder is renamed to `.NAME.old` until the new one is in place. With `durable`, the data is flushed to
    disk, which is slower but survives a power cut.
    """
    partial, old = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial"), path.with_name(f".{path.name}.old")
    try:
        yield partial
        if durable:
            for written in [*partial.rglob("*"), partial]:
                fsync(written)
        if path.is_dir() and partial.is_dir():
            remove(old)
            path.rename(old)
        partial.replace(path)
        if durable:
            fsync(path.parent)
        remove(old)
    finally:
        remove(partial)


def fsync(path: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder, or flush a file that is opened read-only
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def read_json(path: Path | None, fix: str = "Remove it, or restore it from a copy") -> dict[str, Any]:
    """Return the contents of a JSON file, or {} if there is no such file. `fix` is the advice if it is damaged."""
    try:
        return json.loads(path.read_bytes()) if path and path.exists() else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). {fix}") from None


def write_text(path: Path, text: str) -> None:
    """Write text atomically. If it contains a URL with a secret, as config.yaml may, only the owner can read it."""
    with atomic_write(path) as partial:
        partial.touch(0o666 if redact(text) == text else 0o600)
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def append_text(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(text)


def without_nan(value: Any, default: Callable[[Any], Any] | None = None) -> Any:
    """Return the value as plain JSON data, with None for NaN and infinity. `default` is passed to json.dumps."""
    return json.loads(json.dumps(value, default=default), parse_constant=lambda _: None)


def is_glob(path: str) -> bool:
    return bool(glob.has_magic(path) or BRACES.search(path))


def matches(pattern: str) -> Iterator[str]:
    """Yield the paths that a glob matches. As in a shell, `*.{py,md}` expands to `*.py` and `*.md`."""
    if braces := BRACES.search(pattern):
        for choice in braces[1].split(","):
            yield from matches(pattern[: braces.start()] + choice + pattern[braces.end() :])
    else:
        yield from glob.iglob(pattern, recursive=True)


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold the lock file `path`. With `wait=False`, raise TimeoutError if a live process holds the lock.

    The kernel releases a flock when its holder dies. Without flock, the holder renews a lease from a thread, and
    another process may take over after LEASE_SECONDS without renewal. filelock's own fallback would never expire.
    """
    import filelock  # Every process imports this file, and few take a lock.

    with contextlib.ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(path, timeout=-1 if wait else 0, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise
            timeout = -1 if wait else 1.5 * LEASE_SECONDS
            held.enter_context(filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS, timeout=timeout))
        yield
