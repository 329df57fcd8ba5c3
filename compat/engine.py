from torch import Tensor

from _moved import moved
from config import Config
from flatlm.training.engine import Engine
from flatlm.training.engines import launched_engine

moved(__name__, "flatlm.training.engine", "flatlm.training.fsdp2", "flatlm.training.zero")


def backward(self: Engine, loss: Tensor) -> None:
    self.accelerator.backward(loss)


Engine.backward = backward  # type: ignore[attr-defined]


def start_engine(config: Config) -> Engine:
    return launched_engine(config.train.tensor_parallel)(config)
