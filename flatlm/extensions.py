"""Load the optional parts of flatlm, called extensions: flatlm/posttrain, flatlm/hf and flatlm/lab.

The core never imports an extension directly. It calls this module when a config or a command needs one. Plain
pretraining therefore runs no extension code, and a copy from `flatlm new DIR --core` works without the extensions.

An extension takes part in a run by overriding one of four classes of the core: Builder and Transform in
models/building.py, Encoder in dataset/documents.py, and Objective in loss.py.
"""

import dataclasses
import importlib
from pathlib import Path
from typing import Any

from flatlm.common.errors import UserError
from flatlm.common.files import PACKAGE
from flatlm.shipped import TO_ADD_EXTENSIONS, extension_of


class MissingExtensionError(UserError):
    """This copy of flatlm does not include the extension that a config or a command needs."""


def has(extension: str) -> bool:
    return (PACKAGE / extension / "__init__.py").is_file()


def load(module: str, purpose: str) -> Any:
    """Import a module of an extension. `purpose` names the feature that needs it, and starts the error message."""
    extension = str(extension_of(Path(module.replace(".", "/") + ".py")))
    if not has(extension):
        raise MissingExtensionError(
            f"{purpose} needs flatlm/{extension}, which this copy leaves out. {TO_ADD_EXTENSIONS}"
        )
    return importlib.import_module(module)


def builder(model: Any) -> Any:
    """Return the subclass of Builder that the config's `model` section needs, or None for model.py."""
    return load("flatlm.hf.wrapper", "model.transformers").HFBuilder if model.transformers else None


def transform(config: Any) -> Any:
    """Return the subclass of Transform that the config needs, or None if the model is trained as it is."""
    return load("flatlm.posttrain.lora", "lora.rank").Lora if config.lora.rank else None


def encoder(config: Any) -> Any:
    """Return the subclass of Encoder that the objective's data needs, or None for plain text."""
    purpose = f"objective={config.objective}"
    return None if config.reads_text else load("flatlm.posttrain.chat.encoder", purpose).ChatEncoder


def kept_models(config: Any, init_model: Any) -> Any:
    """Return the KeptModels that stores a run's LoRA base, teacher and reward models, or None if it has none."""
    is_needed = config.lora.rank or config.frozen_models
    return load("flatlm.posttrain.kept_models", "this run").KeptModels(config, init_model) if is_needed else None


# A copy without flatlm/posttrain uses these stand-ins for the post-training settings, with every feature turned off.


class NoPostTraining:
    frozen_models: dict[str, str] = {}
    rollout_code = ()

    def objective_details(self) -> list[str]:
        return []

    def check_post_training(self) -> None:
        """Do nothing: no post-training key can be set, and a post-training objective fails when it is loaded."""

    settle_rollouts = check_post_training


@dataclasses.dataclass
class NoLoss:
    teacher = teacher_quantize = None


@dataclasses.dataclass
class NoRollout:
    rewards = ()


@dataclasses.dataclass
class NoLora:
    rank: int = 0  # The key is kept so that a LoRA run is rejected, not mistaken for a full model.


def post_training_settings() -> tuple[type, type, type, type]:
    """Return the post-training base classes of Config and its `loss` section, then the `rollout` and `lora` classes."""
    if not has("posttrain"):
        return NoPostTraining, NoLoss, NoRollout, NoLora
    settings = load("flatlm.posttrain.settings", "a config")
    return settings.PostTraining, settings.PostTrainingLoss, settings.RolloutConfig, settings.LoraConfig
