"""Opens a MODEL argument (a run folder, a checkpoint, a Transformers folder or a hub id), or PEFT's adapters."""

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves  # torch has no public name for it

from config import ModelConfig
from flatlm.common import choices, hardware, hub
from flatlm.common.errors import UserError
from flatlm.common.files import atomic_write
from flatlm.hf import from_hf, to_hf, wrapper
from flatlm.hf.hf_folder import Adapted, Stored, open_stored
from flatlm.models import checkpoint, migrations, surgery
from flatlm.models.building import new_model, outline, refuse_untrusted, stored_tensors
from flatlm.models.probe_logits import refuse_changed_export, refuse_changed_model
from flatlm.posttrain import lora, nf4
from flatlm.tokenizer import Tokenizer, load_tokenizer
from model import Transformer

Trust = bool | list[str]  # whether a checkpoint may run any layer that it names, or which
KEPT_BASE = "base-model"  # in a run folder
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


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
    adapters: Callable[[], lora.Adapters] = dict  # those that `read` has merged in, of every stage since a full one
    is_reward_model: bool = False
    has_head: bool = True  # False for a sequence classifier that was saved without its language model's head

    def require_language_model(self) -> None:
        if not self.has_head:
            raise UserError(
                f"{self.name} is a sequence classifier, and was saved without a head that predicts tokens. "
                "It can only score pairs, or be trained with objective=reward"
            )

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

    def four_bit_weights(self) -> list[str]:
        return [f"blocks.{name}.weight" for name in nf4.linears(outline(self.config).blocks)]

    def in_four_bits(self) -> "Pretrained":
        """Return the model that QLoRA starts from, in which the weights under the adapters are rounded to NF4."""
        names = set(self.four_bit_weights())

        def read(name: str) -> Tensor:
            return nf4.rounded(self.read(name), self.adapters().get(name)) if name in names else self.read(name)

        return dataclasses.replace(self, read=read)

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

    def as_base(self, copy: Path) -> dict[str, Any]:
        """Return what a LoRA checkpoint records of its base, for `base_of`. `copy` is where `keep_in` put it."""
        record = {"name": self.name, "fingerprint": self.fingerprint(), "keeps_adapters": bool(self.adapters())}
        return record | {"kept": self.saved and str(copy.resolve())}  # for a checkpoint that is copied out of its run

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
        if quantize or config.transformers or holds_more_than_weights(outline(config)):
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
        if quantize:
            nf4.fill(model, self.weight, self.adapters(), device)
        return model.eval().requires_grad_(False)

    def load_for_inference(self, device: torch.device, precision: str = "auto") -> Transformer:
        """Load the weights in this precision, and run the model under autocast, as a run's validation does."""
        if precision == "auto":
            precision = "fp32" if device.type == "cpu" else choices.precision(hardware.features(device))
            if precision == "fp16" and self.config.transformers:  # only model.py keeps its residual stream in fp32
                precision = "fp32"
        model = self.load(device, DTYPES[precision])
        if precision != "fp32":
            vars(model)["forward"] = torch.autocast(device.type, DTYPES[precision])(model.forward)
        return model


def holds_more_than_weights(model: Transformer) -> bool:
    """Whether some layer has a buffer, or keeps a tensor in a plain attribute."""
    values = [value for layer in model.modules() for key, value in vars(layer).items() if key != "_parameters"]
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(values))


def base_of(saved: checkpoint.Checkpoint, trust_code: Trust = False) -> Pretrained:
    """Open the model under a LoRA checkpoint's adapters: its run's copy, or where it was, or where init_from leads."""
    record, config = saved.state["base"], saved.config
    commits = saved.state["circumstances"].get("hub_commits", {})
    hub.pin({name: commit for name, commit in commits.items() if name.startswith("models/")})
    # A model that a run keeps has its own base inside it. The base-model beside it is that of the run.
    owner = saved.folder.parent if "checkpoint-" in saved.folder.name else saved.folder
    places = [owner / KEPT_BASE, record.get("kept"), record["name"]]
    found = next((place for place in places if place and Path(place).is_dir()), None)
    name = found or (config.model.init_from if Path(record["name"]).is_absolute() else record["name"])
    try:
        base = open_model(str(name), trust_code=trust_code)
        if base.stored and config.model.transformers:
            base = open_transformers(base.stored, as_theirs=True)
        if not base.has_fingerprint(record["fingerprint"]):
            raise UserError("its weights have changed")
    except UserError as error:
        raise UserError(
            f"{saved.folder} holds only adapters for {record['name']}. "
            f"Put that model back, or a copy of it in {owner / KEPT_BASE}: {error}"
        ) from None
    if config.lora.quantize and not record.get("keeps_adapters"):  # earlier releases rounded them with the rest
        base.adapters = dict
    return base


def open_checkpoint(saved: checkpoint.Checkpoint, weights: str | None = None, trust_code: Trust = False) -> Pretrained:
    refuse_untrusted(saved.folder, saved.config.model, trust_code)
    refuse_changed_model(saved)
    file = saved.weights_file(weights)
    saved.verify([file, "tokenizer.json"])
    config, tensors = saved.config, saved.tensors(file)
    name, tokenizer = str(saved.folder.resolve()), load_tokenizer(saved.folder)
    model = Pretrained(name, config.model, tokenizer, lambda name: tensors[name](), saved, file=file)
    model.is_reward_model = saved.is_reward_model
    if not config.lora.rank:
        return model

    base = base_of(saved, trust_code)
    start = base.in_four_bits() if config.lora.quantize else base
    shapes = {name: tensor.shape for name, tensor in stored_tensors(outline(config.model)).items()}
    own = lora.stored_adapters(tensors, config.lora.alpha / config.lora.rank)

    def read_merged(name: str) -> Tensor:
        if name in tensors:  # a buffer
            return tensors[name]()
        weight = start.fitted(name, shapes[name], config.model)
        if (rows := name.removesuffix("weight") + "lora_rows") in tensors:
            return weight.float().index_add(0, torch.tensor(config.lora.tokens), tensors[rows]())
        return weight.float() + nf4.update_of(own[name], weight.device) if name in own else weight

    adapters = functools.cache(lambda: lora.summed(base.adapters(), own))
    return dataclasses.replace(model, read=read_merged, base=base, adapters=adapters, has_head=base.has_head)


def open_transformers(stored: Stored, as_theirs: bool = False) -> Pretrained:
    """As our own model where model.py expresses it, or else as Transformers' class."""
    tokenizer, read = stored.tokenizer, None
    if not as_theirs:
        with contextlib.suppress(from_hf.InexpressibleError):
            config, family = from_hf.read_config(stored)
            read = from_hf.read_weight(stored, family, config)
    if not read:
        config = dataclasses.replace(wrapper.describe(wrapper.settings_of(stored)), init_from=stored.name)
        read = wrapper.read_weight(stored, config)
        if stored.is_classifier and not to_hf.classifier_name(config):
            raise UserError(
                f"{stored.name} cannot be opened: its family biases, scales or caps its logits, so no row of the "
                "head gives its score. The reward `classifier` can still use it"
            )
    model = Pretrained(stored.name, config, tokenizer, read, stored=stored)
    model.adapters = functools.cache(lambda: to_hf.import_adapters(stored.adapters(), config))
    model.is_reward_model, model.has_head = stored.is_reward_model, stored.has_head
    return model


def open_fork(stored: Stored, trust_code: Trust) -> Pretrained:
    """Open an export with a modelling file, which holds our own config and weights, and the files of custom layers."""
    config = ModelConfig(**stored.config_json["flatlm"])
    for slot, name in config.named_layers.items():
        if name.startswith("."):  # a file in the export
            if not Path(stored.name).is_dir():
                raise UserError(f"{stored.name} has code of its own. Download it to a folder, and give that folder")
            setattr(config, slot, str(Path(stored.name, name[1:].replace(":", ".py:"))))
    refuse_untrusted(stored.name, config, trust_code)
    refuse_changed_export(stored.config_json["probe_logits"], config)
    tensors = stored.extras | {key.removeprefix("model."): read for key, read in stored.readers().items()}
    model = Pretrained(stored.name, config, load_tokenizer(stored.name), lambda name: tensors[name]())
    model.adapters, model.is_reward_model = functools.cache(stored.adapters), stored.is_reward_model
    return model


def open_model(name: str, weights: str | None = None, trust_code: Trust = False) -> Pretrained:
    """`weights` chooses a checkpoint's raw or average weights."""
    if saved := checkpoint.find(name):
        return open_checkpoint(saved, weights, trust_code)
    path = Path(name).expanduser()
    if path.suffix == ".gguf" and path.is_file():
        raise UserError(f"{name} is GGUF, which flatlm only writes. Give the run or folder that it was exported from")
    if path.is_file():
        raise UserError(f"{name} is a file. Give the folder that holds it: {path.parent}")
    if not path.is_dir() and (path.is_absolute() or (path.parent.is_dir() and len(path.parts) > 1)):
        raise UserError(f"there is no folder {name}. Give a run, a checkpoint, a Transformers folder or a hub id")
    stored = open_stored(str(path.resolve()) if path.is_dir() else name)
    is_fork = "flatlm" in hub.read_json(stored.name, "config.json")
    return open_fork(stored, trust_code) if is_fork else open_transformers(stored)
