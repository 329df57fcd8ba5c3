"""Tells whether the code still computes the model that a checkpoint was trained as.

A checkpoint stores a few logits of a miniature of its model: the same switches and layers, with small sizes and
weights that follow from their names. They depend on the code alone, not on training, the device or sharding, and
take milliseconds for a model of any size. An edit that leaves them alone passes, which a hash of the file cannot allow.
"""

import dataclasses
import os
import zlib

import numpy as np
import torch

from config import ModelConfig
from flatlm.common import provenance
from flatlm.common.console import warn
from flatlm.common.errors import UserError
from flatlm.models.building import new_model, stored_tensors
from flatlm.models.checkpoint import Checkpoint

VOCABULARY, LENGTH = 64, 128
TOLERANCE = 2e-3  # of the largest logit
GO_ON = "FLATLM_ALLOW_CHANGED_MODEL"


def miniature(model: ModelConfig) -> ModelConfig:
    """What is null stays null, for a layer that reads it."""
    return dataclasses.replace(
        model,
        n_layers=min(model.n_layers, 12),
        d_model=32,
        n_heads=4,
        n_kv_heads=model.n_kv_heads and (4 if model.kv_heads == model.n_heads else 2),
        head_dim=model.head_dim and 8,
        d_mlp=32 * model.experts_per_token if model.d_mlp or model.experts else None,
        experts=model.experts and min(model.experts, 2 * model.experts_per_token),
        vocab_size=VOCABULARY,
        max_positions=LENGTH,
        window=model.window and min(model.window, 16),
        activation_checkpointing=False,
    )


@torch.no_grad()
def probe_logits(config: ModelConfig) -> list[list[float]] | None:
    """Of two rows. None for Transformers' classes, which are not our code, and for layers that cannot be so small."""
    if config.transformers:
        return None
    small = miniature(config)
    try:
        with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            torch.default_generator.manual_seed(0)
            model = new_model(small).eval()
            for name, tensor in stored_tensors(model).items():
                if tensor.is_floating_point():
                    tensor.copy_(weights_for(name, tensor.shape))
            ids = torch.from_numpy(np.random.RandomState(0).randint(VOCABULARY, size=(2, LENGTH)))
            logits = model(ids)[:, 15::16, :4].flatten(1)
    except Exception:  # a user's layer may raise anything. If it cannot run at its real size either, the run says so
        return None
    return [[float(f"{logit:.5g}") for logit in row] for row in logits.nan_to_num().tolist()]


def weights_for(name: str, shape: torch.Size) -> torch.Tensor:
    """Large enough that every layer, and a cap on the logits, shows in the result. RandomState's stream is frozen."""
    noise = torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape))
    if len(shape) < 2:
        return 1 + 0.2 * noise
    return noise / shape[-1] ** 0.5 * (1 if name.startswith("blocks.") else 4)


def agrees(probe: list[list[float]], config: ModelConfig) -> bool:
    """One row is enough: on another CPU, rounding may send a token of the other to another expert."""
    before, now = np.array(probe), probe_logits(config)
    return bool(now and abs(before - now).max(axis=1).min() <= TOLERANCE * abs(before).max())


def refuse_changed_export(probe: list[list[float]] | None, config: ModelConfig) -> None:
    if probe and not agrees(probe, config):
        raise UserError(
            "the installed flatlm computes another model than the one that was exported. "
            "Install the version or fork of flatlm that trained it"
        )


def refuse_changed_model(saved: Checkpoint) -> None:
    then, config = saved.state["circumstances"], saved.config.model
    files = provenance.named_files(config.named_layers.values())
    edited = [file for file, digest in files.items() if then.get("files", {}).get(file, digest) != digest]
    if not saved.state["probe"]:
        if edited:
            warn(f"{', '.join(edited)} has changed since {saved.folder} was saved, so this may be another model")
        return
    if not (os.environ.get(GO_ON) or agrees(saved.state["probe"], config)):
        changed = provenance.changed_files(then["files"], provenance.code_files(config.named_layers.values()))
        suspects = [file for file in changed if file in ("model.py", *files) or "/layers/" in file] or ["model.py"]
        raise UserError(
            f"the code no longer computes the model that {saved.folder} was trained as: its probe logits differ. "
            f"Undo the edit to {', '.join(suspects[:5])} (the run's summary.json has its commit, and code.diff the "
            f"rest), or set {GO_ON}=1 to load its weights into the model as it now is"
        )
