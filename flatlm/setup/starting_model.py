"""Opens model.init_from, and takes its shape and its weights. Training model.py from scratch does not import this."""

import dataclasses
import functools
from typing import Any

from config import TRAINING_KEYS, Config, ModelConfig, check_shape
from flatlm.common.errors import UserError
from flatlm.distributed.engine import Engine
from flatlm.layers.rope_scaling import SCALING_KEYS, TRAINED_WINDOW, scaling_kind
from flatlm.models import surgery
from flatlm.models.building import builder_of, refuse_unfit_arguments, taken_arguments, transform_of
from flatlm.models.checkpoint import Checkpoint
from pretrained import Pretrained, Trust, open_model

DERIVED = {"n_kv_heads": "kv_heads", "head_dim": "d_head", "d_mlp": "d_hidden"}


def open_init_model(config: Config, saved: Checkpoint | None, trust_code: Trust) -> Pretrained | None:
    """Open model.init_from, and copy its shape into the config. A resume or a branch opens it only for LoRA."""
    if saved:
        init_model = transform_of(saved.config).base_of(saved, trust_code)
        adopt_shape(config, saved.config.model)
        return init_model
    init_model = builder_of(config.model).reopened(open_model(str(config.model.init_from), trust_code=trust_code))
    adopt_shape(config, init_model.config)
    return init_model


def adopt_shape(config: Config, shape: ModelConfig) -> None:
    """Copy `shape` into config.model. A given key that contradicts it is an error, unless model.strict is false."""
    model = config.model
    if not model.strict:
        shape = with_overrides(shape, model)
    free = TRAINING_KEYS | {"parameters", "args"}
    for key in (field.name for field in dataclasses.fields(shape) if field.name not in free):
        ours, theirs = getattr(model, key), getattr(shape, DERIVED.get(key, key))
        if key == "max_positions" and ours and shape.positions != "learned":
            continue  # No weights depend on max_positions.
        if f"model.{key}" in config.given and ours not in (None, theirs):
            advice = "Remove that key, or set model.strict=false to change the model"
            if not builder_of(shape).is_resizable and key != "vocab_size":
                advice = "It runs as a Transformers class, so set model.transformers and model.strict=false instead"
            elif not model.strict:
                continue
            raise UserError(f"model.{key} is {ours}, but {model.init_from} has {theirs}. {advice}")
        setattr(model, key, getattr(shape, key))
    model.args = taken_arguments(model, shape.args) | model.args
    if model.strict:
        refuse_unfit_arguments(model.init_from, shape, model.args)
    check_shape(model)


def with_overrides(shape: ModelConfig, model: ModelConfig) -> ModelConfig:
    """Fill in model.rope_scaling from `shape`, and return `shape` with the changes of model.transformers applied."""
    if model.rope_scaling and TRAINED_WINDOW in SCALING_KEYS.get(scaling_kind(model.rope_scaling), ()):
        window = (shape.rope_scaling or {}).get(TRAINED_WINDOW, shape.context)
        model.rope_scaling = {TRAINED_WINDOW: window} | model.rope_scaling
    return builder_of(model).shape(shape) or shape


def fill_from(init_model: Pretrained, model: Any, engine: Engine) -> None:
    """Copy the weights of model.init_from into `model`. Weights that it lacks keep their initial values."""
    weight_status = {} if model.config.strict else surgery.weight_status(init_model.config, model.config)
    is_same_shape = model.config.strict and not model.config.new_rows
    read = init_model.weight if is_same_shape else functools.partial(init_model.fitted, model=model.config)
    transform = transform_of(engine.config)
    for name, tensor in transform.loaded_tensors(model).items():
        if weight_status.get(name) != surgery.NEW:
            engine.write(tensor, read(name, getattr(tensor, "ds_shape", tensor.shape)))
    transform.finish_loading(model, init_model, read, engine.device)
