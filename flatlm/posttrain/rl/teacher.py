"""Loads the frozen teacher model for distillation, and computes its logits one chunk of tokens at a time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from config import Config
from flatlm.common.errors import UserError
from flatlm.common.hardware import DTYPES
from flatlm.distributed.engine import Engine
from flatlm.models.building import outline, require_causal
from flatlm.posttrain import nf4
from flatlm.posttrain.kept_models import has_fingerprint
from flatlm.posttrain.lora import refuse_bent_linears
from flatlm.tokenizer import Tokenizer
from pretrained import Pretrained, open_model


def open_teacher(config: Config) -> Pretrained:
    try:
        teacher = open_model(str(config.teacher), trust_code=config.trust_code or config.model.layer_names)
        teacher.require_language_model()
        require_causal(teacher.config, "distillation")
        return teacher
    except UserError as error:
        raise UserError(f"loss.teacher: {error}") from None


def teacher_size(config: Config) -> int:
    """Count the teacher's parameters for the memory estimate. A 4-bit weight counts as its share of a 16-bit one."""
    model = outline(open_teacher(config).config)
    size = sum(p.numel() for p in model.parameters())
    quantized = sum(p.numel() for p in model.blocks.parameters() if p.ndim == 2) if config.loss.teacher_quantize else 0
    return size - int(quantized * (1 - nf4.BYTES_PER_WEIGHT / 2))


def check_teacher(config: Config, tokenizer: Tokenizer) -> None:
    teacher, name = open_teacher(config), config.loss.teacher
    ours, theirs = tokenizer.backend.get_vocab(), teacher.tokenizer.backend.get_vocab()
    if ours != theirs:
        token = min(ours.items() ^ theirs.items(), key=lambda entry: entry[1])[0]
        raise UserError(
            f"loss.teacher, {name}, has a different vocabulary: {len(theirs):,} tokens, and the student has "
            f"{len(ours):,}. They first differ at {token!r}. Choose a teacher with the student's tokenizer, or train a "
            "new student by removing model.init_from, data.tokenizer and data.new_tokens"
        )
    if config.loss.teacher_quantize:
        refuse_bent_linears(teacher.config, "loss.teacher_quantize")
    if teacher.config.positions == "learned" and config.data.row_length > teacher.config.context:
        raise UserError(f"loss.teacher, {name}, has only {teacher.config.context} positions. Lower data.seq_len")


class Teacher:
    def __init__(self, config: Config, device: torch.device, ranks: Engine) -> None:
        opened = open_teacher(config)
        self.identity = {"name": config.loss.teacher, "fingerprint": opened.fingerprint()}  # for checkpoints
        self.has_fingerprint = functools.partial(has_fingerprint, opened)
        dtype = DTYPES[ranks.precision]
        self.autocast = functools.partial(torch.autocast, device.type, dtype, enabled=dtype != torch.float32)
        if config.loss.teacher_quantize or not ranks.shards_frozen_models:  # Four-bit weights cannot be sharded.
            self.model: Any = opened.load(device, dtype, quantize=bool(config.loss.teacher_quantize))
        else:
            from torch.distributed.fsdp import fully_shard

            self.model = opened.load("cpu", dtype)
            for block in self.model.blocks:  # The head stays whole, to compute logits one chunk at a time.
                fully_shard(block, mesh=ranks.replicas, reshard_after_forward=True)
            self.model.to(device)

    def refuse_other(self, identity: dict[str, Any]) -> None:
        """Raise an error if the teacher has the recorded name but other weights. A branch may name a new teacher."""
        if identity["name"] == self.identity["name"] and not self.has_fingerprint(identity["fingerprint"]):
            raise UserError(f"the weights of loss.teacher, {identity['name']}, have changed. Restore the original ones")

    @torch.no_grad()
    def read(self, ids: Tensor, lengths: tuple[int, ...] | None) -> Callable[[Tensor, int], Tensor]:
        """Run the teacher, and return a function that gives its logits, (n, width), at n indices of `ids.flatten()`."""
        with self.autocast():
            x = self.model(ids, lengths=lengths, on_hidden=lambda model, hidden: hidden).flatten(0, 1)

        @torch.no_grad()
        def logits_at(places: Tensor, width: int) -> Tensor:
            with self.autocast():
                logits = self.model.predict(x[places][None])[0, :, :width].float()
            if padding := width - logits.shape[1]:  # The student's head may have more padding rows.
                logits = torch.cat([logits, logits.amin(1, keepdim=True).expand(-1, padding)], dim=1)
            return logits

        return logits_at
