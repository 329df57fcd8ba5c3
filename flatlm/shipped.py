"""List the files that go into a wheel and that `flatlm new` copies.

The build hook runs this file before flatlm is installed, so it must not import from flatlm.
"""

import contextlib
import subprocess
from pathlib import Path

TOP = ["*.py", "README.md", "CHANGELOG.md", "requirements*.txt", "pyproject.toml", "LICENSE", ".gitignore"]
FOLDERS = [".ci", "accelerate_configs", "benchmarks", "configs", "docs", "experiments", "scripts", "tests"]
# The files and folders of each extension. An extension may import the ones listed before it. The core imports none.
EXTENSIONS = {
    "posttrain": ["flatlm/posttrain", "objectives.py", "rewards.py", "tests/posttrain"],
    "hf": ["flatlm/hf", "flatlm/models/hf.py", "export.py", "tests/hf"],
    "lab": ["flatlm/lab", "flatlm/evaluation", "ablate.py", "scale.py", "eval.py", "pipeline.py", "tests/lab"],
}
EXTENSIONS["lab"] += ["experiments/arithmetic", "experiments/tool_use", "experiments/sentiment.yaml"]
EXTENSIONS["lab"] += [  # These benchmarks measure the extensions.
    f"benchmarks/{name}.py"
    for name in ("few_shot", "generation", "loading", "post_training", "published_runs", "qlora")
]
TO_ADD_EXTENSIONS = "To add it and keep your edits, run in this copy: flatlm new ../full && cp -Rn ../full/. ."


def extension_of(path: Path) -> str | None:
    """Return the extension that a file belongs to, or None for the core. The path is relative to a checkout."""
    return next((name for name, parts in EXTENSIONS.items() if any(map(path.is_relative_to, parts))), None)


def tracked(root: Path) -> set[Path] | None:
    """Return the files that git tracks, or None if `root` is not a git checkout or train.py is not in its index."""
    with contextlib.suppress(OSError):
        listed = subprocess.run(["git", "ls-files", "-z"], cwd=root, capture_output=True).stdout
        if b"train.py" in (names := listed.split(b"\0")):
            return {Path(name.decode(errors="surrogateescape")) for name in names}
    return None


def template_files(root: Path) -> list[Path]:
    """List the files to ship, relative to `root`. Files that git does not track may be data or secrets: skip them."""
    found = [path for pattern in TOP for path in root.glob(pattern)]
    for folder in FOLDERS:
        for path in (root / folder).rglob("*"):
            inner = path.relative_to(root / folder).parts
            if not any(part.startswith(".") or part in ("__pycache__", "runs", "wandb") for part in inner):
                found.append(path)
    names, known = {path.relative_to(root) for path in found if path.is_file()}, tracked(root)
    return sorted(names if known is None else names & known)


def package_files(package: Path) -> list[Path]:
    """List the package's files, relative to `package`, without the template folder that a wheel adds."""
    names = (path.relative_to(package) for pattern in ("*.py", "py.typed") for path in package.rglob(pattern))
    return sorted(name for name in names if name.parts[0] != "template")
