"""Opens a MODEL argument (a run folder, a checkpoint, a Transformers folder or a hub id), or PEFT's adapters."""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from config import ModelConfig
from flatlm.common import hub
from flatlm.common.errors import UserError
from flatlm.common.files import atomic_write
from flatlm.hf import from_hf, wrapper
from flatlm.hf.hf_folder import Adapted, Stored, open_stored
from flatlm.models import checkpoint, migrations, surgery
from flatlm.models.building import new_model, outline, refuse_untrusted, stored_tensors
from flatlm.models.probe_logits import refuse_changed_model
from flatlm.posttrain import lora, nf4
from flatlm.tokenizer import Tokenizer, load_tokenizer
from model import Transformer

Trust = bool | list[str]  # whether a checkpoint may run any layer that it names, or which
KEPT_BASE = "base-model"  # in a run folder


@dataclasses.dataclass
class Pretrained:
    name: str  # a hub id, or an absolute path
    config: ModelConfig
    tokenizer: Tokenizer
    read: Callable[[str], Tensor]  # a parameter's value by its name, fetched when asked for
    saved: checkpoint.Checkpoint | None = None
    stored: Stored | None = None  # if it came from Transformers
    file: str = "model.safetensors"  # of `saved`
    base: "Pretrained | None" = None  # if `saved` holds adapters

    def weight(self, name: str, shape: torch.Size) -> Tensor:
        try:
            value = self.read(name)
        except KeyError:
            raise UserError(f"{self.name} has no {name}. Has model.py changed since it was saved?") from None
        if value.shape != shape:
            raise UserError(f"{name} is {list(value.shape)} in {self.name}, but {list(shape)} in the model")
        return value

    def fitted(self, name: str, shape: torch.Size, model: ModelConfig) -> Tensor:
        """For a `model` that may have more tokens or positions, or a head of its own."""
        value = self.read("embedding.weight" if name == "head.weight" and self.config.tie_embeddings else name)
        return surgery.fitted(name, value, shape, model)

    def fingerprint(self) -> str:
        """Of every weight. It tells whether adapters, or a student, still have the model that they began with."""
        if self.saved:  # whose files are already summed
            own = self.saved.state["files"][self.file]
            return f"{own:08x}{self.base.fingerprint() if self.base else ''}"
        if self.stored and not isinstance(self.stored, Adapted) and (commit := hub.locate(self.name)[1]):
            return commit
        value = 0
        for name in sorted(stored_tensors(outline(self.config))):
            value = zlib.crc32(self.read(name).flatten().contiguous().view(torch.uint8).numpy().data, value)
        return f"{value:08x}"

    def has_fingerprint(self, fingerprint: str | int) -> bool:
        if isinstance(fingerprint, str):
            return fingerprint == self.fingerprint()
        first_block = [name for name, _ in outline(self.config).blocks[0].named_parameters("blocks.0")]
        if fingerprint == migrations.old_fingerprint(self.read, first_block, self.config):
            return True
        if self.stored and not self.config.transformers:  # model.py may not have expressed it then
            return open_transformers(self.stored, as_theirs=True).has_fingerprint(fingerprint)
        return False

    def keep_in(self, folder: Path) -> None:
        """Give a run its own copy of a model from another run, which may go on and replace or prune it."""
        if self.saved and self.saved.folder.resolve() != folder.resolve():
            with atomic_write(folder) as aside:
                self.saved.link_weights(aside)
                if self.base:
                    self.base.keep_in(aside / KEPT_BASE)

    @torch.no_grad()
    def load(
        self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32, quantize: bool = False
    ) -> Transformer:
        """The model, ready for inference. `quantize` keeps the blocks' linear layers in four bits."""
        config = self.config
        if quantize or config.named_layers or config.transformers or any(True for _ in outline(config).buffers()):
            # Such a model may compute tensors that are not stored, so it is really built.
            with torch.random.fork_rng([]):
                model = new_model(config, nf4.shrink if quantize else lambda block: block)
            for p in model.parameters():  # and no buffer: RoPE's frequencies must not be rounded
                p.data = p.data.to(dtype) if p.is_floating_point() else p.data
            model.to(device)
        else:
            model = outline(self.config)
            blanks = {name: torch.empty(p.shape, device=device, dtype=dtype) for name, p in model.state_dict().items()}
            model.load_state_dict(blanks, assign=True)
        for name, tensor in stored_tensors(model).items():
            tensor.copy_(self.weight(name, tensor.shape))
        nf4.fill(model, self.weight, device)
        return model.eval().requires_grad_(False)


def candidates(name: str, trust_code: Trust, as_theirs: bool) -> Iterator[Pretrained]:
    """The model there now, and then the others of its run: further training replaces a checkpoint-best."""
    model = open_model(name, trust_code=trust_code)
    yield open_transformers(model.stored, as_theirs) if model.stored and as_theirs else model
    for folder in checkpoint.numbered(model.saved.folder.parent).values() if model.saved else []:
        other = checkpoint.Checkpoint(folder)
        yield from (open_checkpoint(other, weights, trust_code) for weights in other.state["weights"])


def base_of(saved: checkpoint.Checkpoint, trust_code: Trust = False) -> Pretrained:
    """The model under a LoRA checkpoint's adapters: its run's own copy, where it was, or where init_from now leads."""
    base, model = saved.state["base"], saved.config.model
    commits = saved.state["circumstances"].get("hub_commits", {})
    hub.pin({name: commit for name, commit in commits.items() if name.startswith("models/")})
    copies = [saved.folder / KEPT_BASE, saved.folder.parent / KEPT_BASE, base.get("kept")]
    was_moved = Path(base["name"]).is_absolute() and not Path(base["name"]).exists()
    names = [*(path for path in copies if path and Path(path).is_dir()), model.init_from if was_moved else base["name"]]
    try:
        for name in names:
            for candidate in candidates(str(name), trust_code, as_theirs=bool(model.transformers)):
                if candidate.has_fingerprint(base["fingerprint"]):
                    return candidate
        raise UserError("its weights have changed")
    except UserError as error:
        raise UserError(
            f"{saved.folder} holds only adapters for {base['name']}. Put that model back: {error}"
        ) from None


def open_checkpoint(saved: checkpoint.Checkpoint, weights: str | None = None, trust_code: Trust = False) -> Pretrained:
    refuse_untrusted(saved, trust_code)
    refuse_changed_model(saved)
    file = saved.weights_file(weights)
    saved.verify([file, "tokenizer.json"])
    config, tensors = saved.config, saved.tensors(file)
    base = base_of(saved, trust_code) if config.lora.rank else None
    read: Callable[[str], Tensor] = lambda name: tensors[name]()  # noqa: E731
    if base:
        model = outline(config.model)
        shapes = {name: tensor.shape for name, tensor in stored_tensors(model).items()}
        read = lora.merged_reader(
            model, lambda name: base.fitted(name, shapes[name], config.model), tensors, config.lora
        )
    name, tokenizer = str(saved.folder.resolve()), load_tokenizer(saved.folder)
    return Pretrained(name, config.model, tokenizer, read, saved, file=file, base=base)


def open_transformers(stored: Stored, as_theirs: bool = False) -> Pretrained:
    """As our own model where model.py expresses it, or else as Transformers' class."""
    tokenizer = stored.tokenizer
    if not as_theirs:
        with contextlib.suppress(from_hf.InexpressibleError):
            config, family = from_hf.read_config(stored)
            return Pretrained(
                stored.name, config, tokenizer, from_hf.read_weight(stored, family, config), stored=stored
            )
    config = dataclasses.replace(wrapper.describe(wrapper.settings_of(stored)), init_from=stored.name)
    return Pretrained(stored.name, config, tokenizer, wrapper.read_weight(stored, config), stored=stored)


def open_model(name: str, weights: str | None = None, trust_code: Trust = False) -> Pretrained:
    """`weights` chooses a checkpoint's raw or average weights."""
    if saved := checkpoint.find(name):
        return open_checkpoint(saved, weights, trust_code)
    path = Path(name).expanduser()
    if path.is_file():
        raise UserError(f"{name} is a file. Give the folder that holds it: {path.parent}")
    if not path.is_dir() and (path.is_absolute() or (path.parent.is_dir() and len(path.parts) > 1)):
        raise UserError(f"there is no folder {name}. Give a run, a checkpoint, a Transformers folder or a hub id")
    return open_transformers(open_stored(str(path.resolve()) if path.is_dir() else name))
