from _moved import moved
from flatlm.common import provenance

SOURCES = sorted(provenance.SOURCES)

moved(__name__, "flatlm.common.provenance")
