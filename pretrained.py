"""Opens a MODEL argument (a run folder, a checkpoint, a Transformers folder or a hub id) as our own model."""

import dataclasses
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import checkpoint
import hf
import lora
from config import ModelConfig
from console import UserError
from model import Transformer
from tokenizer import Tokenizer, load_tokenizer


@dataclasses.dataclass
class Pretrained:
    name: str  # a hub id, or an absolute path
    config: ModelConfig
    tokenizer: Tokenizer
    read: Callable[[str], Tensor]  # a parameter's value by its name, fetched when asked for
    saved: checkpoint.Checkpoint | None = None

    def weight(self, name: str, shape: torch.Size) -> Tensor:
        try:
            value = self.read(name)
        except KeyError:
            raise UserError(f"{self.name} has no {name}. Has model.py changed since it was saved?") from None
        if value.shape != shape:
            raise UserError(f"{name} is {list(value.shape)} in {self.name}, but {list(shape)} in the model")
        return value

    def fingerprint(self) -> int:
        """Tells whether adapters still sit on the weights that they were trained on."""
        names = ("norm.weight", "blocks.0.attention.query.weight", "blocks.0.mlp.down.weight")
        return zlib.crc32(b"".join(self.read(name).float().contiguous().numpy().tobytes() for name in names))

    def load(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> Transformer:
        """The model, ready for inference."""
        with torch.device("meta"):
            model = Transformer(self.config)
        weights = {
            name: self.weight(name, p.shape).to(device, dtype, copy=True, memory_format=torch.contiguous_format)
            for name, p in model.state_dict().items()
        }
        model.load_state_dict(weights, assign=True)
        return model.eval().requires_grad_(False)


def base_of(saved: checkpoint.Checkpoint) -> Pretrained:
    """The model under a LoRA checkpoint's adapters: where it was, or else where model.init_from now leads."""
    base = saved.state["base"]
    was_moved = Path(base["name"]).is_absolute() and not Path(base["name"]).exists()
    try:
        model = open_model(str(saved.config.model.init_from) if was_moved else base["name"])
        if model.fingerprint() != base["fingerprint"]:
            raise UserError("its weights have changed")
    except UserError as error:
        raise UserError(
            f"{saved.folder} holds only adapters for {base['name']}. Put that model back: {error}"
        ) from None
    return model


def open_checkpoint(saved: checkpoint.Checkpoint, weights: str | None = None) -> Pretrained:
    file = saved.weights_file(weights)
    saved.verify([file, "tokenizer.json"])
    config, tensors = saved.config, saved.tensors(file)
    base = base_of(saved) if config.lora.rank else None

    def read(name: str) -> Tensor:
        return lora.merged(name, base.read(name), tensors, config.lora) if base else tensors[name]()

    return Pretrained(str(saved.folder.resolve()), config.model, load_tokenizer(saved.folder), read, saved)


def open_model(name: str, weights: str | None = None) -> Pretrained:
    """`weights` chooses a checkpoint's raw or average weights."""
    if saved := checkpoint.find(name):
        return open_checkpoint(saved, weights)
    path = Path(name).expanduser()
    if path.is_file():
        raise UserError(f"{name} is a file. Give the folder that holds it: {path.parent}")
    if not path.is_dir() and (path.is_absolute() or (path.parent.is_dir() and len(path.parts) > 1)):
        raise UserError(f"there is no folder {name}. Give a run, a checkpoint, a Transformers folder or a hub id")
    name = str(path.resolve()) if path.is_dir() else name
    config, family = hf.read_config(name)
    return Pretrained(name, config, load_tokenizer(name), hf.read_weight(name, family, config))
