"""The fixture that the checks run on: a shrunken copy of a config, with models and short runs made from it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import Config
from config_io import known_here, updated
from flatlm.common.console import silence
from flatlm.models.building import builder_of, new_model
from flatlm.setup.resolve_config import resolve, trusted
from flatlm.setup.starting_model import adopt_shape
from loss import objective_class
from model import Transformer
from pretrained import open_model

Train = Callable[..., dict[str, Any]]
LENGTH = 24
TEACHER_PLACEHOLDER = "a stand-in"  # A Fixture replaces this value of loss.teacher with a teacher that it trains.
NO_TEACHER = {"objective": "pretrain", "loss.teacher": None, "data.path": "builtin:python", "data.form": None}
NO_NOISE = {"model.dropout": 0, "model.attention_dropout": 0, "loss.neftune_alpha": 0}
QUIET = {  # settings for a throwaway run, which needs no samples, plots or periodic checkpoints
    "log": {"interval": 1, "metrics": None, "trackers": [], "sample_interval": 0, "plot": False},
    "eval": {"interval": 0, "interval_epochs": None, "max_batches": 1, "patience": None, "tasks": []},
    "checkpoint": {"interval": 0, "interval_epochs": None, "milestones": []},
    "train": {"max_minutes": None, "stop_after_step": None, "profile": False},
}


def changed(config: Config, *layers: dict[str, Any]) -> Config:
    """Apply overrides in order. They are marked as inherited, so one that has no effect on this config is no error."""
    config = functools.reduce(updated, map(known_here, layers), config)
    config.inherited |= config.given.keys()
    return config


def shrink(config: Config) -> Config:
    """Return the config with small sizes and the same features. Built-in data and byte tokens avoid any download."""
    config = updated(config)
    if config.model.init_from:
        adopt_shape(config, open_model(config.model.init_from, trust_code=trusted(config)).config)
    model = config.model
    is_text = (objective_class(config).reads or config.data.form or "text") == "text"
    kv_heads = 4 if model.kv_heads == model.n_heads else 2
    # A custom block or architecture may need more layers to show its pattern, as a U-net does.
    crosses_blocks = {"block", "architecture"} & model.named_layers.keys()
    layers = min(model.n_layers, 4 if crosses_blocks else 2)
    small: dict[str, Any] = {"init_from": None, "n_layers": layers, "d_model": 64}
    small["window"] = model.window and min(model.window, 8)  # A larger window would mask nothing.
    if model.window_pattern and set(model.window_pattern[:layers]) != set(model.window_pattern):
        small["window_pattern"] = "SL"
    small |= {"n_heads": 4, "n_kv_heads": kv_heads}
    small |= {"head_dim": 16 if model.d_head * model.n_heads == model.d_model else 8}
    small |= {"d_mlp": 128 - 128 % model.experts_per_token, "freeze": [], "strict": True}
    if not model.experts:  # Keep None values, or a layer that reads one would pass here and fail in training.
        small |= {key: None for key in ("n_kv_heads", "head_dim", "d_mlp") if getattr(model, key) is None}
    small |= dict.fromkeys(["vocab_size", "max_positions", "parameters"])
    small |= {"depth": None, "base_width": model.base_width and 32, "base_layers": model.base_layers and 1}
    if not (builder := builder_of(model)).is_resizable:
        config.model, config.given, small = builder.shrunken(), {}, {}
    changes: dict[str, Any] = {
        "model": small,
        "data": {"path": "builtin:python" if is_text else "builtin:arithmetic", "tokenizer": "byte", "seq_len": 48}
        | {"val_fraction": 0.05, "text_field": "text", "columns": {}, "skip_steps": []}
        | dict.fromkeys(["stride", "chat_template", "test_fraction", "test_path"]),
        "train": {"max_steps": 4, "batch_size": 4, "device": "cpu", "precision": "fp32", "compile": False}
        | {"fast_paths": True, "tensor_parallel": 1, "context_parallel": 1},
        "rollout": {"max_tokens": 6, "tools": [], "environment": None},
        "rollout.rewards": [{"function": "regex", "args": {"pattern": "[a-z]"}}],
        "lora": {"rank": 0, "quantize": None},
        "loss.teacher": config.loss.teacher and TEACHER_PLACEHOLDER,
        "schedule": {"warmup_steps": 0, "stable_steps": None, "decay_steps": None, "cooldown": None},
    }
    if config.schedule.short_steps:
        changes |= {"schedule.short_steps": 2, "schedule.short_len": 16}
    return changed(config, changes)


@dataclasses.dataclass
class Fixture:
    config: Config  # It is shrunken, except under --overfit_tiny.
    train: Train
    folder: Path
    tracebacks: set[str] = dataclasses.field(default_factory=set)  # the errors whose traceback has been printed

    def __post_init__(self) -> None:
        if self.config.loss.teacher == TEACHER_PLACEHOLDER:
            with silence():
                teacher = self.run("teacher", NO_TEACHER | {"train.max_steps": 20, "optim.lr": 3e-3})
            self.config = changed(self.config, {"loss.teacher": str(teacher)})

    @functools.cached_property
    def small(self) -> "Fixture":
        return dataclasses.replace(self, config=shrink(self.config))

    def fresh_model(self, changes: dict[str, Any] = NO_NOISE) -> Transformer:
        torch.manual_seed(0)
        config = resolve(changed(self.config, changes))[0].model
        return new_model(config).eval()

    def perturbed_model(self, changes: dict[str, Any]) -> Transformer:
        """Return a model with noise added to every weight, since a zero-initialised one hides the layers behind it."""
        model = self.fresh_model(changes)
        for p in model.parameters():
            p.data += 0.8 / math.sqrt(model.config.d_model) * torch.randn_like(p)
        return model

    @functools.cached_property
    def model(self) -> Transformer:
        return self.perturbed_model(NO_NOISE)

    @property
    def ids(self) -> Tensor:
        return torch.randint(256, (3, LENGTH), generator=torch.Generator().manual_seed(0))

    def run(self, name: str, changes: dict[str, Any]) -> Path:
        self.train(changed(self.config, QUIET, {"log.out_dir": self.folder}, changes), name, resume=True)
        return self.folder / name
