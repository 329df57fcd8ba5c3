"""Keeps the other models that a run depends on: its LoRA base model, its teacher and its reward models.

A model that came from another run is copied into this run's folder. Checkpoints identify it by a fingerprint.
"""

import os
import shutil
from pathlib import Path
from typing import Any

from config import Config
from flatlm.common.errors import RunError
from flatlm.common.files import atomic_write
from flatlm.models import checkpoint, migrations
from flatlm.models.building import outline
from flatlm.models.checkpoint import Checkpoint
from flatlm.setup.resolve_config import trusted
from pretrained import Pretrained, open_model

KEPT_BASE = "base-model"  # in a run folder


class KeptModels:
    """Opens the models when the run is planned, so that `keep` notices if one is replaced before it is copied."""

    def __init__(self, config: Config, init_model: Pretrained | None) -> None:
        self.models = {KEPT_BASE: init_model} if init_model and config.lora.rank else {}
        for folder, name in config.frozen_models.items():
            if checkpoint.find(place := str(config.kept.get(name, name))):
                self.models[folder] = open_model(place, trust_code=trusted(config))

    def keep_in(self, run: Path) -> None:
        for folder, model in self.models.items():
            keep(model, run / folder)

    def base_record(self, run: Path) -> dict[str, Any] | None:
        """Return what a LoRA checkpoint records of its base, for `Lora.base_of`. That reads every weight."""
        if not (base := self.models.get(KEPT_BASE)):
            return None
        record = {"name": base.name, "fingerprint": base.fingerprint(), "keeps_adapters": bool(base.adapters())}
        return record | {"kept": base.saved and str((run / KEPT_BASE).resolve())}  # for a checkpoint that is moved away


def keep(model: Pretrained, folder: Path) -> None:
    """Give a run its own copy of a model from another run, which may go on and replace or prune it."""
    if model.saved and model.saved.folder.resolve() != folder.resolve():
        with atomic_write(folder) as aside:
            link_weights(model.saved, aside)
            if model.base:
                keep(model.base, aside / KEPT_BASE)


def link_weights(saved: Checkpoint, folder: Path) -> None:
    """Fill `folder` with what opens this model, as hard links where the file system allows, or else copies."""
    tensors = {name for name in saved.state["files"] if name.endswith(".safetensors")}
    for name in {"state.json", *saved.state["files"]} - tensors.difference(saved.state["weights"].values()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(saved.folder / name, folder / name)
        except OSError:
            shutil.copy(saved.folder / name, folder / name)  # with its mode, since a config may hold a secret
    if Checkpoint(folder).state != saved.state or Checkpoint(saved.folder).state != saved.state:
        raise RunError(f"{saved.folder} was replaced while this run was starting from it. Run the same command again")


def has_fingerprint(model: Pretrained, fingerprint: str | int) -> bool:
    """Tell whether the model is the one of which a checkpoint recorded this. Formats 1 and 2 recorded a number."""
    if isinstance(fingerprint, str):
        return fingerprint == model.fingerprint()
    first_block = [name for name, _ in outline(model.config).blocks[0].named_parameters("blocks.0")]
    if fingerprint == migrations.old_fingerprint(model.read, first_block, model.config):
        return True
    if model.stored and not model.config.transformers:  # model.py may not have expressed it then
        return has_fingerprint(model.as_their_class(), fingerprint)
    return False
