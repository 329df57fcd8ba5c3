"""The base class of all objectives, and the pretraining loss. objectives.py has the losses of post-training.

An objective turns a micro-batch into a summed loss, a count to divide that sum by, and metrics. To add an objective,
subclass the most similar one in a file of your own.

Each metric is a (sum, count) pair. Both are added up over micro-batches and ranks before they are divided, so the split
of a batch changes neither the gradient nor the logs. No loss here reads a tensor's value, because the CPU would then
wait for the GPU. Counts come from `batch.examples`, which stay on the CPU, and metrics are read only when logged.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from config import FORMS, Config
from data import Batch, Splitter
from flatlm import extensions
from flatlm.common import named
from flatlm.common.errors import UserError
from flatlm.common.hardware import send
from flatlm.common.running_means import Metrics as Metrics
from flatlm.common.running_means import add
from flatlm.distributed.engine import Ranks
from flatlm.layers.head import IGNORE as IGNORE
from flatlm.models.building import is_causal, transform_of
from flatlm.tokenizer import Tokenizer


@dataclasses.dataclass
class Objective:
    """The base class of objectives. If a subclass is a dataclass, `loss.args` sets the fields that it adds."""

    config: Config
    tokenizer: Tokenizer
    model: Any  # the model being trained; it takes the arguments of Transformer.forward
    reference: Callable[..., Any]  # the frozen initial model, if `needs_reference` returns True
    device: torch.device
    _: dataclasses.KW_ONLY
    ranks: Any = dataclasses.field(default_factory=lambda: Ranks(0, 1))  # for collectives; a run passes its engine
    splitter: Splitter = dataclasses.field(default_factory=lambda: Splitter(1))  # makes this rank's micro-batches

    # A subclass overrides these attributes and static methods to tell the rest of the code how to run it.
    reads: ClassVar[str | None] = "text"  # the form of its data: a value of config.FORMS. None defers to data.form.
    samples: ClassVar[bool] = False  # whether it generates its own completions, as online RL does
    allows_dropout: ClassVar[bool] = False  # Dropout would make a policy differ from a reference with the same weights.
    score: ClassVar[str] = "val_loss"  # the metric that chooses checkpoint-best
    higher_is_better: ClassVar[bool] = False

    @staticmethod
    def needs_reference(config: Config) -> bool:
        return True

    @staticmethod
    def other_parameters(config: Config) -> int:
        """Return the parameter count of any model that the objective loads itself, for the memory estimate."""
        return 0

    @staticmethod
    def settle_config(config: Config) -> None:
        """Fill in settings that the config leaves open. This is called before the tokenizer is chosen."""

    @staticmethod
    def check_setup(config: Config, tokenizer: Tokenizer) -> None:
        """Raise UserError if the objective cannot run with this config. This is called before the data is loaded."""

    @staticmethod
    def more_fields(config: Config, sampler: Any, plan: Any) -> dict[str, Any]:
        """Return the values of any fields that the run must supply, such as an online objective's rollouts."""
        return {}

    @staticmethod
    def comparison_key(config: Config) -> list[Any]:
        """Return the settings that define the validation score. Two runs are comparable only if their keys match."""
        return [config.objective, vars(config.loss) | {"sft_weight": 0}]

    def steps_per_draw(self) -> int:
        """Return how many steps' examples each `next(loader)` gives."""
        return 1

    def prepare(self, loader: Iterator[list[Batch]], step: int) -> tuple[list[Batch], Metrics]:
        """Return this rank's micro-batches for the step, and any metrics to log about them."""
        return next(loader), {}

    def count(self, batch: Batch) -> int:
        """Return what this micro-batch adds to the count that divides the summed loss: by default, its targets."""
        return batch.count

    def begin_step(self, batches: list[Batch], total: Callable[[list[int]], list[float]]) -> None:
        """Inspect the step's micro-batches before any loss is computed. `total` sums numbers over the ranks."""

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Return the loss summed over the micro-batch, as a scalar, and metrics as {name: (sum, count)}."""
        raise NotImplementedError

    def log_probs(self, model: Callable[..., Any], batch: Batch, **options: Any) -> Any:
        """Return per-token log-probs, (batch, time). A prompt shared by several completions is computed once."""
        return prefix_sharing().log_probs(model, batch, self.shares_prompts, **options)

    @functools.cached_property
    def shares_prompts(self) -> bool:
        return prefix_sharing().is_on(self.config.model)

    def validate(self, batches: list[Batch], number: int) -> Metrics:
        """Return the metrics, including "loss", of this rank's micro-batches of validation batch `number`."""
        totals: Metrics = {}
        for batch in batches:
            loss, metrics = self.loss(batch.to(self.device))
            totals = add(totals, metrics | {"loss": (loss, self.count(batch))})
        return totals

    def generate(self, prompt: list[int], max_tokens: int, choose: Callable[[Tensor], Tensor]) -> list[int]:
        """Return up to `max_tokens` ids that follow the prompt. Only a model with `causal = False` needs this method.

        `choose` samples ids, (n,), from logits, (n, vocabulary), with the user's seed, temperature, top-k and top-p.
        """
        raise NotImplementedError

    def open_records(self, tracker: Any) -> Callable[[int], None] | None:
        """Return a function to call with the step at each log line, or None. Online RL logs its rollouts this way."""
        return None

    def overfitted(self, first: float, last: float) -> bool:
        """Return whether the first and the latest loss on one repeated batch show that the model has memorized it."""
        # The loss may not reach 0: LoRA freezes the head, and a model that is not causal may get very noisy inputs.
        has_floor = not (transform_of(self.config).is_identity and is_causal(self.config.model))
        return last < (first / 2 if has_floor else 0.1)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` saved. The base class saves nothing."""


class NextToken(Objective):
    """Pretraining: next-token cross-entropy on every target that is not IGNORE."""

    allows_dropout = True
    plain_losses: tuple[float, ...] = ()  # each step's plain cross-entropy, recorded only under train.overfit

    @staticmethod
    def needs_reference(config: Config) -> bool:
        return False

    @staticmethod
    def comparison_key(config: Config) -> list[Any]:
        return [config.form]  # Validation uses plain cross-entropy, whatever loss a subclass trains on.

    def prepare(self, loader: Iterator[list[Batch]], step: int) -> tuple[list[Batch], Metrics]:
        batches, schedule = next(loader), self.config.schedule
        if step <= schedule.short_steps and self.config.reads_text:  # sequence-length warm-up
            batches = [batch.map(lambda rows: rows.view(-1, schedule.short_len)) for batch in batches]
        return batches, {}

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        weights = torch.ones_like(batch.ids, dtype=torch.float32)  # With weights, the model sums the log-probs.
        options = {"lengths": batch.lengths, "noise": self.noise(batch), "smoothing": self.config.loss.label_smoothing}
        return -self.model(batch.ids, batch.targets, weights, count=batch.count, **options), {}

    def noise(self, batch: Batch) -> Tensor | None:
        """Return the amplitude of NEFTune's noise for each token, (batch, time), or None if NEFTune is off."""
        if not self.config.loss.neftune_alpha:
            return None
        lengths = np.array(batch.lengths or [batch.ids.shape[1]] * len(batch.ids))
        seq_len = torch.from_numpy(lengths.repeat(lengths)).view_as(batch.ids)  # the length of each token's sequence
        return send(self.config.loss.neftune_alpha / (seq_len * self.config.model.d_model).sqrt(), self.device)

    def validate(self, batches: list[Batch], number: int) -> Metrics:
        totals: Metrics = {}
        for batch in batches:
            size = int(self.tokenizer.byte_counts(batch.ids.numpy(), batch.targets.numpy()).sum())
            nats, metrics = self.cross_entropy(batch.to(self.device))
            totals = add(totals, {"loss": (nats, batch.count), "bits_per_byte": (nats / math.log(2), size)} | metrics)
        return totals

    def cross_entropy(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Return the summed cross-entropy for validation, without label smoothing or NEFTune, and any metrics."""
        return -self.model(batch.ids, batch.targets, lengths=batch.lengths, count=batch.count).sum(), {}

    def begin_step(self, batches: list[Batch], total: Callable[[list[Any]], list[float]]) -> None:
        if self.config.train.overfit and is_causal(self.config.model):
            with torch.no_grad():
                nats, count = total(list(map(float, NextToken.validate(self, batches, 0)["loss"])))
            self.plain_losses += (nats / count,)

    def overfitted(self, first: float, last: float) -> bool:
        """Judge by plain cross-entropy, since a subclass's loss may have a floor, or be low from a wrong sign."""
        plain = self.plain_losses or (first, last)
        has_floor = last > plain[-1] + 0.2  # Label smoothing does this, and also keeps the cross-entropy above 0.1.
        return super().overfitted(plain[0], plain[-1]) or (has_floor and plain[-1] < 0.5)


@functools.cache
def prefix_sharing() -> Any:
    return extensions.load("flatlm.posttrain.shared_prefix", "an objective's log_probs")


def objective_class(config: Config) -> type[Objective]:
    """Return the class that `objective` names, and record in the config which form of data that class reads."""
    shipped = {"pretrain": NextToken}
    if config.objective in FORMS.keys() - shipped.keys():
        shipped = extensions.load("objectives", f"objective={config.objective}").OBJECTIVES
    kind = named.find(config.objective, "objective", shipped, Objective)
    if kind.reads not in FORMS.values():
        known = ", ".join(dict.fromkeys(filter(None, FORMS.values())))
        raise UserError(f"the objective {config.objective} has reads = {kind.reads!r}. Set it to one of: {known}")
    set_by_the_run = {field.name for field in dataclasses.fields(Objective)} | {"rollouts"}
    own = {field.name for field in dataclasses.fields(kind) if field.init} - set_by_the_run
    for name in config.loss.args.keys() - own:
        raise UserError(f"loss.args has {name}, but the @dataclass fields of {kind.__name__} are only: {sorted(own)}")
    for name, value in config.loss.args.items():
        if kind.__dataclass_fields__[name].type in (int, float) and isinstance(value, str):
            raise UserError(f"loss.args.{name} is {value!r:.80}, but takes a number")
    config.declared_form = kind.reads
    return kind


def make_objective(config: Config, tokenizer: Tokenizer, model: Any, *fields: Any, **more: Any) -> Objective:
    kind: Any = objective_class(config)
    objective = kind(config, tokenizer, model, *fields, **more, **config.loss.args)
    for name, value in vars(objective).items():
        tensors = value.parameters() if isinstance(value, nn.Module) else [value]
        if value is not model and any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors):
            raise UserError(
                f"the objective's {name} would never be trained, because only the model's parameters are. "
                "Move it into a layer of the model, or freeze it with requires_grad_(False)"
            )
    return objective


def well_formed(result: Any) -> tuple[Tensor, Metrics]:
    """Return the result of an objective's `loss` unchanged, or raise an error if it has the wrong structure."""
    match result:
        case (Tensor(ndim=0), dict(metrics)) if all(isinstance(pair, tuple | list) for pair in metrics.values()):
            return result
    raise UserError("an objective's loss must return a summed scalar and its metrics: loss, {name: (sum, count)}")


def no_reference(*args: Any, **options: Any) -> Any:
    raise UserError("the objective calls self.reference, but no reference was built. Make needs_reference return True")
