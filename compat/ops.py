from torch import Tensor

import model
from _moved import moved, old_arguments

moved(
    __name__,
    "flatlm.layers.fast",
    "flatlm.layers.masks",
    "flatlm.layers.cpu",
    "flatlm.layers.head",
    "model",
    fast="enabled",
    Visible="Mask",
    _AMD="AMD",
    _ONEDNN="ONEDNN",
)

log_probs = old_arguments(model.log_probs, hidden="x", head="weight")


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return model.rms_norm(x.type_as(weight), weight, eps)
