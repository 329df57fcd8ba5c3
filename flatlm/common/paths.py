"""Where this code lies."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
# The folder of train.py: the checkout, or the copy of it that a wheel carries.
ROOT = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parent
