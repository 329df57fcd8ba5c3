"""Measures the model between steps: validation scores, benchmark tasks, a text sample and scalar parameters."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import torch

from config import Config
from data import Data, Splitter
from flatlm import extensions
from flatlm.common.errors import UserError
from flatlm.common.running_means import Metrics, add, means
from flatlm.dataset.documents import encoder_class
from flatlm.dataset.examples import TRAINED
from flatlm.distributed.engine import Engine
from flatlm.models.batching import KeptGraphs
from flatlm.models.building import is_causal, require_causal
from flatlm.models.sampling import Sampler
from flatlm.setup.memory_estimate import keeps_decoder_graphs
from flatlm.tokenizer import Tokenizer
from loss import NextToken, Objective, objective_class


@contextlib.contextmanager
def evaluating(engine: Engine) -> Iterator[None]:
    """Turn off dropout and gradients, and swap in the EMA or a schedule-free optimizer's averaged weights."""
    set_aside = engine.optimizer.named.evaluation_weights() if engine.optimizer.named else {}

    def swap_average() -> None:
        engine.release()
        if engine.config.optim.ema_decay:
            for p in engine.groups:
                raw, average = engine.read(p).clone(), engine.read(p, "average")
                engine.write(p, average)
                engine.write(p, raw, "average")
        else:
            for weight, other in set_aside.items():
                set_aside[weight] = engine.read(weight).clone()
                engine.write(weight, other)

    swap_average()
    engine.model.eval()
    engine.evaluation.callback(swap_average)
    engine.evaluation.callback(engine.model.train)
    with torch.no_grad():
        yield
    engine.raise_if_peer_failed()
    engine.evaluation.close()  # Not in a `finally`: after an error, `rescue` closes it on all ranks together.


def make_sampler(engine: Engine, tokenizer: Tokenizer) -> Sampler:
    any_rank = engine.any_rank if engine.shards_weights else None
    kept = KeptGraphs(engine.model, engine.device) if keeps_decoder_graphs(engine.config, engine) else None
    return Sampler(engine.forward, engine.config.model, tokenizer, engine.device, any_rank=any_rank, kept_graphs=kept)


def validate(objective: Objective, data: Data, engine: Engine, tasks: Any) -> dict[str, float]:
    """Return the scores on the validation set and on eval.tasks, and the values of one-element parameters."""
    engine.raise_if_peer_failed()
    with evaluating(engine):
        scores = score(objective, data, objective.splitter, engine.gather)
        scores |= score_tasks(engine.config, make_sampler(engine, data.tokenizer), engine, tasks)
        return scores | read_scalars(engine)


def score(objective: Objective, data: Data, splitter: Splitter, gather: Callable[[Any], list[Any]]) -> dict[str, float]:
    """Score the whole validation set, with a loss for each source if there are several. Sums stay on the device."""
    totals: Metrics = {}
    for source in data.validation:
        for number, batches in enumerate(data.validation_batches(source, splitter)):
            gather(None)  # A failed rank reports here, before the others block while gathering sharded weights.
            metrics = objective.validate(batches, number)
            totals = add(totals, metrics)
            if len(data.validation) > 1:
                totals = add(totals, {f"loss/{source}": metrics["loss"]})
    scores = {f"val_{name}": value for name, value in means(totals, gather).items()}
    if "val_bits_per_byte" in scores:
        scores["val_perplexity"] = math.exp(min(scores["val_loss"], 700))
    return scores


def load_tasks(names: list[str], shots: int | None = None) -> Any:
    if not names:
        return None
    if not find_spec("lm_eval"):
        raise UserError("benchmark tasks need lm-evaluation-harness: pip install lm-eval")
    return extensions.load("flatlm.hf.harness", "eval.tasks").Tasks(names, shots)


def score_tasks(config: Config, sampler: Sampler, engine: Engine, tasks: Any) -> dict[str, float]:
    """Score eval.tasks. Every rank scores every question, so that all ranks gather sharded weights together."""
    if not tasks:
        return {}
    engine.raise_if_peer_failed()
    chat = sampler.tokenizer.chats and config.eval.task_template
    results = tasks.score(sampler, chat, config.eval.task_limit, intervals=False)
    return {f"task/{task}/{name}": value for task, scores in results.items() for name, value in scores.items()}


def sample_prompt(config: Config, data: Data, tokenizer: Tokenizer) -> list[int]:
    """Return the ids of log.sample_prompt, or else an example's start: 8 tokens, or a chat up to its first reply."""
    if (prompt := config.log.sample_prompt) is not None:
        try:
            return encoder_class(config).encode_prompt(tokenizer, prompt)
        except UserError as error:
            raise UserError(f"log.sample_prompt: {error}") from None
    rows = [*data.validation.values(), *(feed.rows for feed in data.feeds.values())]
    example = rows[0][0]
    if example.flags is None:
        return example.ids[:8].tolist()
    first_trained = int((example.flags & TRAINED).argmax())
    return example.ids[: first_trained or len(example.ids)].tolist()


def sample(objective: Objective, data: Data, engine: Engine) -> str:
    """Generate a sample. The prompt and the seed never change, so samples differ only by what the model learned."""
    config, tokenizer = engine.config, data.tokenizer
    engine.raise_if_peer_failed()
    with evaluating(engine):
        prompt = sample_prompt(config, data, tokenizer)
        sampler = dataclasses.replace(make_sampler(engine, tokenizer), temperature=0.8)
        sampler.generate = None if is_causal(config.model) else objective.generate
        [(completion, _)] = sampler.complete([prompt], config.log.sample_tokens, [config.seed])
        return tokenizer.decode(prompt + completion)


def read_scalars(engine: Engine) -> dict[str, float]:
    """Return the value of each one-element parameter, such as a learned temperature."""
    singles = {name: p for name, p in engine.trained.items() if getattr(p, "ds_numel", p.numel()) == 1}
    return {f"scalar/{name}": float(engine.read(p)) for name, p in singles.items()}


def loss_key(config: Config) -> list[Any]:
    """Return a key that two runs share if their val_loss measures the same thing. Only such runs may be ranked.

    A custom objective that overrides the validation gets a key of its own, unless it also defines `comparison_key`.
    """
    kind, methods = objective_class(config), {"validate", "cross_entropy", "comparison_key"}
    latest = next(base for base in kind.__mro__ if vars(base).keys() & methods)
    is_declared = "comparison_key" in vars(latest) or latest.__module__ == "objectives"
    return kind.comparison_key(config) + ([] if is_declared else Objective.comparison_key(config))


def has_own_loss(config: Config) -> bool:
    """Tell whether val_loss is anything other than the cross-entropy of the next token."""
    return loss_key(config) != [config.form] or not is_causal(config.model)


def refuse_next_token_uses(config: Config) -> None:
    """Reject next-token training or scoring of a model that is not causal, since that model can see its targets."""
    kind = objective_class(config)
    inherits_validation = kind is not NextToken and loss_key(config) == [config.form]
    if kind.generate is Objective.generate or inherits_validation or kind.samples:
        require_causal(config.model, f"objective={config.objective}")
    if config.eval.tasks:
        require_causal(config.model, "eval.tasks")
