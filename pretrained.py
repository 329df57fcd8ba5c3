"""Opens a trained model: a run folder, a checkpoint, a Transformers folder, a hub id, or PEFT adapters."""

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves  # torch has no public version of this function.

from config import Config, DataConfig, ModelConfig
from config_io import applied, override_layer
from flatlm import extensions
from flatlm.common import hardware, hub, named
from flatlm.common.errors import UserError
from flatlm.common.hardware import DTYPES
from flatlm.models import building, checkpoint, surgery
from flatlm.models.building import new_model, outline, refuse_untrusted, stored_shapes, stored_tensors
from flatlm.models.probe import refuse_changed_model
from flatlm.tokenizer import Tokenizer, load_tokenizer
from model import Transformer

if TYPE_CHECKING:
    from flatlm.models.sampling import Generate
    from loss import Objective

Trust = bool | list[str]  # True lets a checkpoint run any custom layer that it names; a list allows only those listed


@dataclasses.dataclass
class Pretrained:
    """A trained model's config and tokenizer, and a way to read its weights. `load` builds the model itself."""

    name: str  # a hub id, or an absolute path
    config: ModelConfig
    tokenizer: Tokenizer
    read: Callable[[str], Tensor]  # reads one parameter by name, on demand
    saved: checkpoint.Checkpoint | None = None
    stored: Any = None  # the folder or hub repository, if the model is in Transformers' format
    file: str = "model.safetensors"  # the weights file in `saved`
    base: "Pretrained | None" = None  # the base model, if `saved` holds LoRA adapters
    adapters: Callable[[], dict[str, Any]] = dict  # the adapters that `read` merges in, from all consecutive LoRA runs
    read_start: Callable[[str], Tensor] | None = None  # like `read`, but without this run's own adapters
    averaged: int = 0  # the number of models that were averaged into this one
    is_reward_model: bool = False
    has_head: bool = True  # False for a sequence classifier that was saved without the language-model head

    def require_language_model(self) -> None:
        if not self.has_head:
            raise UserError(
                f"{self.name} is a sequence classifier, and was saved without a head that predicts tokens. "
                "It can only score pairs, or be trained with objective=reward"
            )

    def set_arguments(self, overrides: Sequence[str]) -> None:
        """Apply --set to entries of model.args and loss.args. The check for edited code has used the stored values."""
        if not overrides:
            return
        stored = self.saved.config if self.saved else Config(model=self.config)
        config = applied(stored, *map(override_layer, overrides))
        config.model.args, config.loss.args = stored.model.args | config.model.args, stored.loss.args | config.loss.args
        building.refuse_unfit_arguments(self.name, self.config, config.model.args)
        self.config = config.model
        if self.saved:
            self.saved.config = config

    def objective(self, model: Transformer, trust_code: bool, data: DataConfig | None = None) -> "Objective":
        """Rebuild the run's objective around `model`, with its saved state. `data` overrides the run's data config."""
        from data import Splitter  # These are slow to import, and a causal model generates without them.
        from loss import make_objective, no_reference

        if not (saved := self.saved):
            raise UserError(f"{self.name} is not a run, so it has no objective. Give the run that it came from")
        config, device = applied(saved.config), model.embedding.weight.device
        config.data, config.trust_code = data or config.data, trust_code
        if not trust_code:
            named.require_trust(config.objective, f"this command needs the objective of {saved.folder},")
        objective = make_objective(config, self.tokenizer, model, no_reference, device)
        objective.splitter = Splitter.for_run(config, self.tokenizer, saved.state["circumstances"]["micro_batch_size"])
        objective.load_state_dict(checkpoint.from_json(saved.state["objective"], saved.state_tensors(), device))
        return objective

    def own_generate(self, model: Transformer, trust_code: bool) -> "Generate | None":
        """Return the objective's `generate` if the model is not causal, or None to use the usual decoding loop."""
        return None if building.is_causal(self.config) else self.objective(model, trust_code).generate

    def reference(self) -> "Pretrained":
        """Return the frozen reference model of a run whose objective has one, such as DPO."""
        assert self.saved
        if self.read_start:
            return dataclasses.replace(self, read=self.read_start)
        self.saved.verify(["reference.safetensors"])
        tensors = self.saved.tensors("reference.safetensors")
        return dataclasses.replace(self, read=lambda name: tensors[name]())

    def weight(self, name: str, shape: torch.Size) -> Tensor:
        try:
            value = self.read(name)
        except KeyError:
            raise UserError(f"{self.name} has no weight {name}. Has model.py changed since it was saved?") from None
        if value.shape != shape:
            raise UserError(f"{name} is {list(value.shape)} in {self.name}, but {list(shape)} in the model")
        return value

    def fitted(self, name: str, shape: torch.Size, model: ModelConfig) -> Tensor:
        """Return a weight, grown to fit a `model` that may have more tokens or positions, or an untied output head."""
        value = self.read("embedding.weight" if name == "head.weight" and self.config.tie_embeddings else name)
        return surgery.fitted(name, value, shape, model)

    def as_their_class(self) -> "Pretrained":
        """Reopen a Transformers model with Transformers' own class, even if model.py can express its architecture."""
        return extensions.load("flatlm.hf.opening", self.name).open_folder(self.name, as_theirs=True)

    def fingerprint(self) -> str:
        """Return a checksum of all weights. LoRA runs record their base model's, and students their teacher's."""
        if self.saved:  # A checkpoint already has a checksum of each file.
            own = self.saved.state["files"][self.file]
            return f"{own:08x}{self.base.fingerprint() if self.base else ''}"
        if self.stored and self.stored.is_whole and (commit := hub.locate(self.name)[1]):
            return commit
        value = 0
        for name in sorted(stored_shapes(self.config)):
            value = zlib.crc32(self.read(name).flatten().contiguous().view(torch.uint8).numpy().data, value)
        return f"{value:08x}"

    @torch.no_grad()
    def load(
        self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32, quantize: bool = False
    ) -> Transformer:
        """Build the model, frozen and in eval mode. `quantize` stores the blocks' linear layers in 4 bits."""
        config, nf4 = self.config, extensions.load("flatlm.posttrain.nf4", "nf4") if quantize else None
        if quantize or holds_more_than_weights(outline(config)):
            # Only __init__ can compute the unsaved tensors and tie the shared ones, so the meta device will not do.
            with torch.random.fork_rng([]):
                model = new_model(config, nf4.shrink if nf4 else lambda block: block)
            for p in model.parameters():  # Cast only the parameters: buffers such as RoPE's must not be rounded.
                p.data = p.data.to(dtype) if p.is_floating_point() else p.data
            model.to(device)
        else:
            model = outline(self.config)
            blanks = {name: torch.empty(p.shape, device=device, dtype=dtype) for name, p in model.state_dict().items()}
            model.load_state_dict(blanks, assign=True)
        for name, tensor in stored_tensors(model).items():
            tensor.copy_(self.weight(name, tensor.shape))
        if nf4:
            nf4.fill(model, self.weight, self.adapters(), device)
        return model.eval().requires_grad_(False)

    def load_for_inference(self, device: torch.device, precision: str = "auto") -> Transformer:
        """Load the weights in this precision, and run the model under autocast, as a run's validation does."""
        if precision == "auto":
            precision = "fp32" if device.type == "cpu" else hardware.precision(hardware.features(device))
            if precision == "fp16" and not building.builder_of(self.config).infers_in_fp16:
                precision = "fp32"
        model = self.load(device, DTYPES[precision])
        if precision != "fp32":
            vars(model)["forward"] = torch.autocast(device.type, DTYPES[precision])(model.forward)
        return model


def holds_more_than_weights(model: Transformer) -> bool:
    """Return whether any layer has a buffer, keeps a tensor in a plain attribute, or shares a weight with another."""
    values = [value for layer in model.modules() for key, value in vars(layer).items() if key != "_parameters"]
    shares_weights = len(model.state_dict()) > len(stored_tensors(model))
    return shares_weights or any(isinstance(leaf, Tensor) for leaf in tree_leaves(values))


def open_checkpoint(saved: checkpoint.Checkpoint, weights: str | None = None, trust_code: Trust = False) -> Pretrained:
    refuse_untrusted(saved.folder, saved.config.model, trust_code)
    refuse_changed_model(saved)
    file = saved.weights_file(weights)
    saved.verify([file, "tokenizer.json"])
    config, tensors = saved.config, saved.tensors(file)
    name, tokenizer = str(saved.folder.resolve()), load_tokenizer(saved.folder)
    model = Pretrained(name, config.model, tokenizer, lambda name: tensors[name](), saved, file=file)
    model.is_reward_model = saved.is_reward_model
    return building.transform_of(config).completed(model, trust_code)


def open_model(name: str, weights: str | None = None, trust_code: Trust = False) -> Pretrained:
    """Open a model by its path or hub id. For a checkpoint, `weights` is "raw", or "average" for the EMA."""
    if saved := checkpoint.find(name):
        return open_checkpoint(saved, weights, trust_code)
    path = Path(name).expanduser()
    if path.is_file():
        raise UserError(f"{name} is a file. Give the folder of a run or a model. GGUF can be exported, but not loaded")
    if not path.is_dir() and (path.is_absolute() or (path.parent.is_dir() and len(path.parts) > 1)):
        raise UserError(f"there is no folder {name}. Give a run, a checkpoint, a Transformers folder or a hub id")
    opening = extensions.load("flatlm.hf.opening", f"{name} is not a run or a checkpoint, so opening it")
    return opening.open_folder(str(path.resolve()) if path.is_dir() else name, trust_code)
