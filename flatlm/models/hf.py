"""Exports that were written with checkpoint format 3 import their base classes as `flatlm.models.hf.fork`."""

from flatlm.hf import fork as fork
