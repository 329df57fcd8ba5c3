"""The uniform average of checkpoints with the same tensors: a model soup, or the last checkpoints of one run."""

import dataclasses

from torch import Tensor

from flatlm.common.errors import UserError
from flatlm.models.building import outline, stored_tensors
from flatlm.posttrain import lora
from pretrained import Pretrained, Trust, open_model


@dataclasses.dataclass
class Average(Pretrained):
    """Its config, tokenizer and run settings are those of the last model."""

    count: int = 1


def shapes_of(model: Pretrained) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in stored_tensors(outline(model.config)).items()}


def open_average(names: list[str], weights: str | None = None, trust_code: Trust = False) -> Pretrained:
    """One name gives that model itself. Weights are read a tensor at a time, so any number of models fit."""
    models = [open_model(name, weights, trust_code) for name in names]
    if len(models) == 1:
        return models[0]
    last, expected = models[-1], shapes_of(models[-1])
    for name, model in zip(names[:-1], models, strict=False):
        found = shapes_of(model)
        if key := next((key for key in expected | found if found.get(key) != expected.get(key)), None):
            raise UserError(
                f"{key} is {found.get(key, 'absent')} in {name}, but {expected.get(key, 'absent')} in {names[-1]}. "
                "Only models with the same tensors can be averaged"
            )
        if model.tokenizer.backend.get_vocab() != last.tokenizer.backend.get_vocab():
            raise UserError(f"{name} and {names[-1]} have different vocabularies, so they cannot be averaged")

    def read(name: str) -> Tensor:
        if not (value := last.read(name)).is_floating_point():  # a counter, say
            return value
        return sum((model.weight(name, value.shape).float() for model in models[:-1]), value.float()) / len(models)

    def adapters() -> lora.Adapters:
        total = lora.summed(*(model.adapters() for model in models))
        return {name: (down, up / len(models)) for name, (down, up) in total.items()}

    average = dataclasses.replace(last, name=" + ".join(names), read=read, adapters=adapters, stored=None, base=None)
    return Average(**vars(average), count=len(models))
