"""Makes a released module's name stand for the modules that now hold its code. A fork can delete this whole folder."""

import functools
import importlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any


def moved(module: str, *homes: str, **renamed: str) -> None:
    """Names that `module` does not define are read from, and written to, the first of `homes` that has them."""
    modules = [importlib.import_module(home) for home in homes]
    replaced: dict[str, list[Any]] = defaultdict(list)

    @functools.cache  # a name that is deleted and set again goes back to where it was
    def find(name: str) -> tuple[ModuleType, str]:
        new = renamed.get(name, name)
        for home in [] if name.startswith("__") else modules:
            if hasattr(home, new):
                return home, new
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    class Moved(ModuleType):
        def __getattr__(self, name: str) -> Any:
            if name == "__all__":
                return [name for name in dir(self) if not name.startswith("_")]
            return getattr(*find(name))

        def __dir__(self) -> list[str]:
            return sorted({*vars(self), *renamed, *(name for home in modules for name in vars(home))})

        def __setattr__(self, name: str, value: Any) -> None:
            if name in vars(self) or not is_moved(name):
                super().__setattr__(name, value)
            else:
                replaced[name].append(getattr(*find(name)))
                setattr(*find(name), value)

        def __delattr__(self, name: str) -> None:
            if name in vars(self):
                super().__delattr__(name)
            elif replaced[name]:  # how a patch of a name that is not in `vars` is undone
                setattr(*find(name), replaced[name].pop())
            else:
                delattr(*find(name))

    def is_moved(name: str) -> bool:
        try:
            return bool(find(name))
        except AttributeError:
            return False

    sys.modules[module].__class__ = Moved


def old_arguments(function: Callable[..., Any], **new_names: str) -> Callable[..., Any]:
    """The function, also taking its parameters by their released names."""

    @functools.wraps(function)
    def adapted(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{new_names.get(name, name): value for name, value in kwargs.items()})

    old_names = {new: old for old, new in new_names.items()}
    signature = inspect.signature(function)
    parameters = [p.replace(name=old_names.get(p.name, p.name)) for p in signature.parameters.values()]
    adapted.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return adapted


def adapt_methods(cls: type, methods: str, **new_names: str) -> None:
    for method in methods.split():
        setattr(cls, method, old_arguments(getattr(cls, method), **new_names))
