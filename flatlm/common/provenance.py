"""Which code and which libraries made a run."""

import contextlib
import hashlib
import platform
import subprocess
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent
SOURCES = sorted([*ROOT.glob("*.py"), *ROOT.glob("experiments/*.py")])
CODE = hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES)).hexdigest()[:16]  # as it was when imported


def git(*arguments: str) -> str:
    with contextlib.suppress(OSError):
        if (ROOT / ".git").exists():  # an installed copy may lie inside someone else's repository
            return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True).stdout.decode(errors="replace")
    return ""


def commit() -> str | None:
    return git("rev-parse", "--verify", "--quiet", "HEAD").strip() or None


def uncommitted_diff() -> str:
    """Edits to tracked files, and new source files and configs in full."""
    new = git("ls-files", "-z", "--others", "--exclude-standard", "--", ":(glob)*.py", "experiments/*.py", "configs")
    return git("diff", "HEAD") + "".join(git("diff", "--no-index", "/dev/null", name) for name in new.split("\0")[:-1])


def versions() -> dict[str, str]:
    libraries = ("torch", "accelerate", "tokenizers", "safetensors", "numpy")
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in libraries}
