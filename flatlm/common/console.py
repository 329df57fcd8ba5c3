"""What a command says to its user, and how it ends. Imports nothing slow, so mistakes are answered at once."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator

from flatlm.common.errors import RunError, UserError, disk_advice, redact

listeners: list[Callable[[str], object]] = []  # each hears all that is said; the run's train.log is one
_silent = False


def invocation(name: str) -> str:
    """How the user runs another of our commands."""
    return f"flatlm {name}" if "FLATLM_COMMAND" in os.environ else f"python {name}.py"


def is_heard() -> bool:
    """Only rank 0 talks."""
    return not _silent and os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """With control characters other than newline and tab spelled out, so that data cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    """The same for a name or a cell, whose line breaks are spelled out too."""
    return printable(text).replace("\n", "\\n")


def say(text: str, *, error: bool = False) -> None:
    text = printable(redact(text))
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


@contextlib.contextmanager
def silence() -> Iterator[None]:
    global _silent
    before, _silent = _silent, True
    try:
        yield
    finally:
        _silent = before


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Wraps a command: a user's mistake becomes one message and exit status 2."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a sample must not crash an ASCII terminal
    write = sys.stderr.write  # tracebacks, argparse and libraries quote URLs too
    sys.stderr.write = lambda text: write(redact(text))  # type: ignore[method-assign]
    try:
        with disk_advice():
            yield
    except (UserError, PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
    except RunError as error:
        sys.exit(printable(f"error: {error}"))
    except KeyboardInterrupt:
        sys.exit("interrupted")
    except BrokenPipeError:  # as in `generate.py | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
