"""Implements LoRA with `peft`. Adapters are added as each block is built, and merged when a checkpoint is opened."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config, ModelConfig
from flatlm.common import hub
from flatlm.common.errors import UserError
from flatlm.models import probe, surgery
from flatlm.models.building import Place, Transform, builder_of, new_model, outline, stored_shapes, stored_tensors
from flatlm.models.checkpoint import SCORE_ROW, Checkpoint
from flatlm.posttrain import nf4
from flatlm.posttrain.chat.encoder import example_chats
from flatlm.posttrain.kept_models import KEPT_BASE, has_fingerprint
from flatlm.posttrain.settings import LoraConfig
from flatlm.tokenizer import Tokenizer
from model import Transformer
from pretrained import Pretrained, Trust, open_model

Adapters = dict[str, nf4.Adapter]  # by the name of the weight that each is merged into
# lora.targets also takes Transformers' names for model.py's layers.
OUR_NAMES = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "out"}
OUR_NAMES |= {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")  # in which peft refuses to adapt out_proj


def linear_names(module: nn.Module) -> list[str]:
    names = (name.split(".")[-1] for name, layer in module.named_modules() if isinstance(layer, nn.Linear))
    return list(dict.fromkeys(names))


def add_adapters(block: nn.Module, config: LoraConfig, in_any_block: Sequence[str] = ()) -> nn.Module:
    """The blocks of a hybrid model differ, so a target need only be among `in_any_block`."""
    peft, linears = nf4.required("peft"), linear_names(block)
    known = list(in_any_block or linears)
    wanted = [name if name in known else OUR_NAMES.get(name, name) for name in config.targets or linears]
    if unknown := set(wanted) - {*linears, *known}:
        raise UserError(
            f"lora.targets names {', '.join(sorted(unknown))}, which no block has. Choose from: {', '.join(known)}"
        )
    if getattr(getattr(block, "config", None), "model_type", None) in MAMBAS and "out_proj" in wanted:
        if config.targets:
            raise UserError("Mamba's fused kernel would skip an adapter on out_proj. Remove it from lora.targets")
        wanted.remove("out_proj")
    for p in block.parameters():
        p.requires_grad_(False)
    if targets := [name for name in linears if name in wanted]:
        settings = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=targets)
        block = peft.inject_adapter_in_model(settings, block)
    return nf4.shrink(block) if config.quantize else block


def add_token_rows(model: Any, tokens: list[int]) -> None:
    """Train some rows of the frozen embedding and head: each gets `lora_rows`, added during a forward pass."""
    tables = [table for table in (model.embedding, model.head) if table is not None]
    is_tied = tables[0].weight is tables[-1].weight
    sharers = {tables[0]: tables} if is_tied else {table: [table] for table in tables}
    for owner in sharers:
        owner.lora_rows = nn.Parameter(owner.weight.new_zeros(len(tokens), owner.weight.shape[1]))
    forward, model.row_scale = model.forward, 1

    @functools.cache
    def index_on(device: torch.device) -> Tensor:
        with torch.inference_mode(False):  # validation may be the first to ask
            return torch.tensor(tokens, device=device)

    def add_to_output(table: Any, inputs: tuple[Tensor], x: Tensor) -> Tensor:
        is_row, row = (inputs[0][..., None] == table.trained_ids).max(-1)
        return x + F.embedding(row, table.lora_rows).type_as(x) * is_row[..., None] * model.row_scale

    if not is_tied and type(model.embedding) is nn.Embedding:  # this spares a copy of the table, and its gradient
        model.embedding.register_forward_hook(add_to_output)
        del sharers[model.embedding]

    def with_rows(ids: Tensor, *args: Any, **options: Any) -> Any:
        index = model.embedding.trained_ids = index_on(ids.device)
        for owner, users in sharers.items():
            weight = owner.weight.index_add(0, index, owner.lora_rows.type_as(owner.weight) * model.row_scale)
            for table in users:
                vars(table)["weight"] = weight  # which hides the parameter
        try:
            return forward(ids, *args, **options)
        finally:
            for table in tables:
                vars(table).pop("weight", None)

    model.forward = with_rows


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def stored_adapters(tensors: dict[str, Callable[[], Tensor]], scale: float = 1.0) -> Adapters:
    """Read a checkpoint's adapters, with `scale` multiplied in."""
    modules = (name.partition(".lora_A")[0] for name in tensors if ".lora_A" in name)
    return {
        f"{module}.weight": (
            tensors[f"{module}.lora_A.default.weight"](),
            scale * tensors[f"{module}.lora_B.default.weight"](),
        )
        for module in modules
    }


def summed(*stages: Adapters) -> Adapters:
    """Join each weight's adapters into one, whose update is the sum of theirs and whose rank is the sum of theirs."""
    joined: Adapters = {}
    for name in dict.fromkeys(name for stage in stages for name in stage):
        downs, ups = zip(*(stage[name] for stage in stages if name in stage), strict=True)
        joined[name] = torch.cat(downs), torch.cat(ups, dim=1)
    return joined


@probe.question
def has_plain_linears(config: ModelConfig) -> bool:
    """Whether each linear layer is the product with its weight, which merging adapters and quantising rely on."""
    layers = [layer for layer in probe.small_model(config).eval().modules() if isinstance(layer, nn.Linear)]
    inputs = [torch.randn(1, 4, layer.in_features) for layer in layers]
    expected = [F.linear(x, layer.weight, layer.bias) for layer, x in zip(layers, inputs, strict=True)]
    return probe.agree([layer(x) for layer, x in zip(layers, inputs, strict=True)], expected)


def refuse_bent_linears(config: ModelConfig, setting: str) -> None:
    if builder_of(config).is_resizable and not has_plain_linears(config):
        raise UserError(
            f"{setting} needs linear layers that only multiply by their weights, but those in {probe.suspects(config)} "
            f"compute something else. Remove {setting}"
        )


def untrained_tokens(config: Config, tokenizer: Tokenizer, init_model: Pretrained) -> set[int]:
    """Find the new tokens, the special tokens of a chat template that the base was not trained on, and a reward's head.

    Their rows are alike, or were never a target. With those frozen, a model may never learn to end its turn.
    """
    ids = set(range(min(init_model.tokenizer.size, init_model.config.vocab_size or 0), tokenizer.size))
    ids |= {tokenizer.added[token] for token in config.data.new_tokens if token in tokenizer.added}
    if config.form == "ranked":
        ids.add(SCORE_ROW)
    if not config.reads_text:
        written = tokenizer.special_ids & {*tokenizer.encode(example_chats(tokenizer))}
        taught = init_model.tokenizer.encode(example_chats(init_model.tokenizer)) if init_model.tokenizer.chats else []
        ids |= written - {*taught} - ({*tokenizer.bos} - tokenizer.stop_ids)
    return ids


def changes_more_than_tokens(old: ModelConfig, new: ModelConfig) -> bool:
    """Tell whether a LoRA run's model drops weights of its base or rescales its positions, which peft cannot do."""
    return surgery.DROPPED in surgery.weight_status(old, new).values() or new.rope_scaling != old.rope_scaling


def four_bit_weights(model: Pretrained) -> list[str]:
    return [f"blocks.{name}.weight" for name in nf4.linears(outline(model.config).blocks)]


def in_four_bits(model: Pretrained) -> Pretrained:
    """Return the model that QLoRA starts from, in which the weights under the adapters are rounded to NF4."""
    names = set(four_bit_weights(model))

    def read(name: str) -> Tensor:
        return nf4.rounded(model.read(name), model.adapters().get(name)) if name in names else model.read(name)

    return dataclasses.replace(model, read=read)


class Lora(Transform):
    """Trains and saves only the adapters. Their base model is frozen, and may be quantized."""

    is_identity = False

    def build(self, place: Place) -> Transformer:
        """Build the model with adapters, and with nothing else to train. `place` gets each block as it is built."""
        config = self.config
        linears = linear_names(outline(config.model).blocks)
        model = new_model(config.model, lambda block: place(add_adapters(block, config.lora, linears)))
        for name, p in model.named_parameters():
            p.requires_grad_(is_adapter(name))
        if config.lora.tokens:
            add_token_rows(model, list(map(int, config.lora.tokens)))
        return model

    def settle(self, tokenizer: Tokenizer, init_model: Pretrained, saved: Checkpoint | None) -> None:
        """Set lora.tokens to the ids whose rows of the embedding and the head are trained with the adapters."""
        config = self.config
        refuse_bent_linears(config.model, "lora.rank")
        weight_status = {} if config.model.strict else surgery.weight_status(init_model.config, config.model)
        for name, status in weight_status.items():
            if status == surgery.NEW or (status == surgery.GROWN and name not in surgery.BY_TOKEN):
                raise UserError(
                    f"{name} is new or has grown, and LoRA would leave it untrained. Set lora.rank=0, and use "
                    "model.freeze"
                )
        ids = (
            set(map(int, saved.config.lora.tokens or [])) if saved else untrained_tokens(config, tokenizer, init_model)
        )
        for token in config.lora.tokens or []:
            number = token if isinstance(token, int) else tokenizer.backend.token_to_id(token)
            if number is None or not 0 <= number < tokenizer.size:
                raise UserError(f"lora.tokens has {token!r}, which is not a token. Add it with data.new_tokens")
            ids.add(number)
        config.lora.tokens = [*sorted(ids)] or None

    def part_of(self, name: str) -> str:
        return "adapters" if is_adapter(name) else super().part_of(name)

    def packed_weights(self, model: nn.Module) -> tuple[int, float]:
        return (count := nf4.count(model)), count * nf4.BYTES_PER_WEIGHT

    def saved_tensors(self, model: nn.Module) -> dict[str, Tensor]:
        tensors = stored_tensors(model).items()
        return {name: tensor for name, tensor in tensors if is_adapter(name) or not isinstance(tensor, nn.Parameter)}

    def loaded_tensors(self, model: nn.Module) -> dict[str, Tensor]:
        tensors = stored_tensors(model).items()
        return {name.replace(".base_layer.", "."): tensor for name, tensor in tensors if not is_adapter(name)}

    def finish_loading(self, model: nn.Module, init_model: Pretrained, read: Any, device: torch.device) -> None:
        if self.config.lora.quantize:
            nf4.fill(model, read, init_model.adapters(), device)

    def reference(self, model: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Run the model with its adapters scaled to 0. peft's switch also freezes them, which confuses FSDP2."""
        layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_A")]
        others = {buffer: buffer.clone() for buffer in model.buffers()}  # as they were at the start

        def switch(scale: int) -> None:
            vars(model)["row_scale"] = scale
            for layer in layers:
                layer.set_scale("default", scale)
            for buffer, other in others.items():
                buffer.data, other.data = other.data, buffer.data

        def reference(*args: Any, **kwargs: Any) -> Any:
            switch(0)
            try:
                return forward(*args, **kwargs)
            finally:
                switch(1)

        return reference

    def base_of(self, saved: Checkpoint, trust_code: Trust) -> Pretrained:
        """Open a checkpoint's base model. Look for the run's own copy, then at its old path, then at init_from."""
        record, config = saved.state["base"], saved.config
        commits = saved.state["circumstances"].get("hub_commits", {})
        hub.pin({name: commit for name, commit in commits.items() if name.startswith("models/")})
        # A model that a run keeps has its own base inside it. The base-model beside it is that of the run.
        owner = saved.folder.parent if "checkpoint-" in saved.folder.name else saved.folder
        places = [owner / KEPT_BASE, record.get("kept"), record["name"]]
        found = next((place for place in places if place and Path(place).is_dir()), None)
        name = found or (config.model.init_from if Path(record["name"]).is_absolute() else record["name"])
        try:
            base = builder_of(config.model).reopened(open_model(str(name), trust_code=trust_code))
            if not has_fingerprint(base, record["fingerprint"]):
                raise UserError("its weights have changed")
        except UserError as error:
            raise UserError(
                f"{saved.folder} holds only adapters, and their base model {record['name']} cannot be used. Restore "
                f"that model, or put a copy of it in {owner / KEPT_BASE}. The cause: {error}"
            ) from None
        if config.lora.quantize and not record.get("keeps_adapters"):  # earlier releases rounded them with the rest
            base.adapters = dict
        return base

    def completed(self, model: Pretrained, trust_code: Trust) -> Pretrained:
        """Return the model with the checkpoint's adapters merged into their base."""
        assert model.saved
        config, tensors = self.config, model.saved.tensors(model.file)
        base = self.base_of(model.saved, trust_code)
        start = in_four_bits(base) if config.lora.quantize else base
        shapes = stored_shapes(config.model)
        own = stored_adapters(tensors, config.lora.alpha / config.lora.rank)

        def read_start(name: str) -> Tensor:
            is_buffer = name in tensors
            return tensors[name]() if is_buffer else start.fitted(name, shapes[name], config.model)

        def read_merged(name: str) -> Tensor:
            weight = read_start(name)
            if name in tensors:
                return weight
            if (rows := name.removesuffix("weight") + "lora_rows") in tensors:
                return weight.float().index_add(0, torch.tensor(config.lora.tokens), tensors[rows]())
            return weight.float() + nf4.update_of(own[name], weight.device) if name in own else weight

        adapters = functools.cache(lambda: summed(base.adapters(), own))
        merged = dataclasses.replace(model, read=read_merged, read_start=read_start, adapters=adapters)
        return dataclasses.replace(merged, base=base, has_head=base.has_head)
