"""flatlm from Python: `train` a config, and `load` a model. docs/python.md has the rest.

This package also holds the machinery under train.py, model.py and data.py. Importing it loads none of that.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from flatlm.common.paths import ROOT

if TYPE_CHECKING:
    from flatlm.api import LanguageModel, RunError, UserError, load, train

__all__ = ["LanguageModel", "RunError", "UserError", "load", "train"]

sys.path += [str(folder) for folder in (ROOT, ROOT / "compat") if str(folder) not in sys.path]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'flatlm' has no attribute {name!r}")
    return getattr(importlib.import_module("flatlm.api"), name)
