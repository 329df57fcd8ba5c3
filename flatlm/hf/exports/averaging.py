"""The uniform average of checkpoints of one shape: a model soup, or the last checkpoints of one run."""

import dataclasses

from torch import Tensor

from config import TRAINING_KEYS
from flatlm.common.errors import UserError
from pretrained import Pretrained, Trust, open_model


@dataclasses.dataclass
class Average(Pretrained):
    """Its tokenizer and run settings are those of the last model."""

    count: int = 1


def shape_of(model: Pretrained) -> dict[str, object]:
    config = model.config
    shape = dataclasses.asdict(config) | {"n_kv_heads": config.kv_heads, "head_dim": config.d_head}
    shape["d_mlp"] = config.d_hidden
    if config.positions != "learned" and not config.rope_scaling:  # then nothing depends on it
        del shape["max_positions"]
    if config.transformers:
        shape["transformers"] = {k: v for k, v in config.transformers.items() if not k.endswith(("dtype", "version"))}
    return {key: value for key, value in shape.items() if key not in {*TRAINING_KEYS, "parameters"}}


def open_average(names: list[str], weights: str | None = None, trust_code: Trust = False) -> Pretrained:
    """One name gives that model itself. Weights are read a tensor at a time, so any number of models fit."""
    models = [open_model(name, weights, trust_code) for name in names]
    last, shape = models[-1], shape_of(models[-1])
    for name, model in zip(names[:-1], models, strict=False):
        for key, value in shape_of(model).items():
            if value != shape.get(key):
                raise UserError(
                    f"model.{key} is {value!s:.60} in {name}, but {shape.get(key)!s:.60} in {names[-1]}. "
                    "Only models of one shape can be averaged"
                )
        if model.tokenizer.backend.get_vocab() != last.tokenizer.backend.get_vocab():
            raise UserError(f"{name} and {names[-1]} have different vocabularies, so they cannot be averaged")
    if len(models) == 1:
        return last

    def read(name: str) -> Tensor:
        if not (value := last.read(name)).is_floating_point():  # a counter, say
            return value
        return sum((model.weight(name, value.shape).float() for model in models[:-1]), value.float()) / len(models)

    return Average(" + ".join(names), last.config, last.tokenizer, read, last.saved, count=len(models))
