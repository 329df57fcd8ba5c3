"""A run's models at its start: built under the engine, and filled with the weights of model.init_from."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from config import Config
from flatlm import extensions
from flatlm.distributed.engine import Engine
from flatlm.models import surgery
from flatlm.models.building import make_model, stored_tensors
from loss import no_reference
from model import Transformer
from pretrained import Pretrained


def build_model(config: Config, engine: Engine) -> Transformer:
    """With adapters if the config has them, and each block handed to the engine as it is built."""
    model = make_model(config, engine.place)
    engine.place_whole(model)
    return model


def load_origin(model: Any, origin: Pretrained | None, engine: Engine) -> None:
    if not origin:
        return
    fates = {} if model.config.strict else surgery.fates(origin.config, model.config)
    is_same_shape = model.config.strict and not model.config.new_rows
    read = origin.weight if is_same_shape else functools.partial(origin.fitted, model=model.config)
    adapters = extensions.adapters(engine.config)
    for name, tensor in (adapters.base_tensors(model) if adapters else stored_tensors(model)).items():
        if fates.get(name) != surgery.NEW:
            engine.write(tensor, read(name, getattr(tensor, "ds_shape", tensor.shape)))
    if adapters and adapters.nf4.count(model):
        adapters.nf4.fill(model, read, origin.adapters(), engine.device)


def build_reference(
    is_needed: bool,
    model: Transformer,
    forward: Callable[..., Any],
    config: Config,
    origin: Pretrained | None,
    engine: Engine,
) -> tuple[Transformer | None, Callable[..., Any]]:
    """A frozen copy of the starting model if one must be kept, and what an objective calls as its reference."""
    if adapters := extensions.adapters(config):
        return None, adapters.without_adapters(model, forward)
    if not is_needed:
        return None, no_reference
    torch.manual_seed(config.seed)
    frozen = build_model(config, engine)
    reference = engine.prepare_frozen(frozen)
    load_origin(frozen, origin, engine)
    return frozen, reference
