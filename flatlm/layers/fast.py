"""train.fast_paths: when it is off, each of our kernels calls torch's plainest operator for its job."""

import contextlib
from collections.abc import Iterator

enabled = True


@contextlib.contextmanager
def plain(on: bool = True) -> Iterator[None]:
    global enabled
    before = enabled
    enabled = enabled and not on
    try:
        yield
    finally:
        enabled = before
