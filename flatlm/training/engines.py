"""Which engine the launcher asked for."""

import os

from flatlm.training.engine import Engine
from flatlm.training.fsdp2 import FSDP2
from flatlm.training.zero import DeepSpeed


def launched_engine() -> type[Engine]:
    for variable, engine in (("ACCELERATE_USE_FSDP", FSDP2), ("ACCELERATE_USE_DEEPSPEED", DeepSpeed)):
        if os.environ.get(variable, "").lower() == "true":
            return engine
    return Engine
