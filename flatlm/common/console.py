"""What a command says to its user, and how it ends. Imports nothing slow, so mistakes are answered at once."""

import contextlib
import difflib
import errno
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

listeners: list[Callable[[str], object]] = []  # each hears all that is said; the run's train.log is one
_silent = False


class UserError(Exception):
    """A mistake that the user can fix. The message names the file, line or key, and the fix."""


class RunError(Exception):
    """A run cannot go on: it diverged, or ran out of memory or disk. One message, and exit status 1."""


class DivergedError(RunError):
    """Too many steps in a row were not finite."""


class UnreachableError(UserError):
    """Remote data could not be opened at the start of a run."""

    def __init__(self, path: str, cause: BaseException) -> None:
        super().__init__(
            f"cannot open {path} ({first_line(cause)}). Check the name, the network and any login. To do without it: "
            "if it is training data, --set data.path=FILE; if it is validation data, --set data.val_fraction=0.05"
        )
        self.path = path

    def __reduce__(self) -> tuple[type[UserError], tuple[str]]:
        return UserError, (str(self),)  # as it arrives from another process


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def suggest(word: str, options: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(options), n=1, cutoff=0)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def invocation(name: str) -> str:
    """How the user runs another of our commands."""
    return f"flatlm {name}" if "FLATLM_COMMAND" in os.environ else f"python {name}.py"


def is_heard() -> bool:
    """Only the main process talks."""
    return not _silent and os.environ.get("RANK", "0") == "0"


def say(text: str, *, error: bool = False) -> None:
    for listener in listeners:
        listener(text)
    stream = sys.stderr if error else sys.stdout
    if is_heard() and stream:
        try:
            print(("\r\033[K" if stream.isatty() else "") + text, file=stream, flush=True)  # over the progress bar
        except OSError:  # nobody reads it any more, as after `| head`. The run goes on, and train.log has it all
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def warn(text: str) -> None:
    say(f"warning: {text}", error=True)


def table(rows: Iterable[Iterable[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def write_text(path: Path, text: str) -> None:
    """Replace a file in one step, so that a crash leaves the old text or the new, never half of either."""
    aside = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        aside.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def append_text(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(text)


@contextlib.contextmanager
def silence() -> Iterator[None]:
    global _silent
    before, _silent = _silent, True
    try:
        yield
    finally:
        _silent = before


@contextlib.contextmanager
def disk_advice() -> Iterator[None]:
    """A full or read-only disk is one message, wherever it strikes."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO):
            raise
        raise RunError(
            f"cannot write {error.filename or 'a file'} ({error.strerror}). Make room, or point log.out_dir or "
            "data.cache_dir at another disk. Checkpoints that were written are intact: continue with --resume"
        ) from None


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Wraps a command: a user's mistake becomes one message and exit status 2."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a sample must not crash an ASCII terminal
    try:
        with disk_advice():
            yield
    except (UserError, PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted")
    except BrokenPipeError:  # as in `generate.py | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
