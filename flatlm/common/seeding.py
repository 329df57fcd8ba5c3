"""Seeds for others' code that draws from the global generators: a harness task, or an RL environment."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def seeded(seed: int | str, numpy_seed: int | None = None) -> Iterator[None]:
    """Seeds Python's and NumPy's global generators, and puts them back afterwards."""
    pythons, numpys = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(random.getrandbits(32) if numpy_seed is None else numpy_seed)
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
