"""A model's scores on text, on answers that are given, and on answers that it samples."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.stats
import torch
from tqdm import tqdm

from config import Config
from data import Batch, pack, stack
from flatlm.common.errors import UserError
from flatlm.common.running_means import add
from flatlm.dataset.examples import Example
from flatlm.dataset.packing import Rows
from flatlm.layers.head import IGNORE
from flatlm.models.sampling import Sampler
from flatlm.posttrain.rl.rollouts import Rollouts
from flatlm.tokenizer import Tokenizer
from loss import Metrics, NextToken
from model import Transformer
from objectives import SFT, RewardModel

BATCH_TOKENS = 4096
PROMPTS_AT_ONCE = 256  # between two calls of the rewards
Scores = dict[str, Any]


def batches(rows: Rows, config: Config, tokenizer: Tokenizer) -> Iterator[Batch]:
    size = max(1, int(BATCH_TOKENS / rows.mean_tokens))
    eos = tokenizer.eos if config.data.document_attention else None
    for start in tqdm(range(0, len(rows), size), "scoring", disable=None, leave=False):
        examples = [rows[i] for i in range(start, min(start + size, len(rows)))]
        yield stack(examples, max(len(e.ids) for e in examples) - 1, eos) if config.form == "text" else pack(examples)


def device_of(model: Transformer) -> torch.device:
    return model.embedding.weight.device


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def interval(values: np.ndarray) -> list[float] | None:
    """95%, for their mean. Wilson's if they are all 0 or 1, which holds even when all are right; or else Student's."""
    if np.isin(values, (0, 1)).all():
        return list(map(float, scipy.stats.binomtest(int(values.sum()), len(values)).proportion_ci(method="wilson")))
    if len(values) < 2:
        return None
    half = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
    return [float(values.mean() - half), float(values.mean() + half)]


def with_interval(name: str, values: np.ndarray) -> Scores:
    return {name: float(values.mean()), f"{name}_interval": interval(values)}


@torch.no_grad()
def score_as_in_training(model: Transformer, tokenizer: Tokenizer, config: Config, sources: dict[str, Rows]) -> Scores:
    """Text, chats, or a reward model's pairs: by the objective's own validation, which needs no reference model."""
    kind = {"text": NextToken, "chats": SFT, "ranked": RewardModel}[str(config.form)]
    objective = kind(config, tokenizer, model, model, device_of(model))
    totals: Metrics = {}
    for name, rows in sources.items():
        for batch in batches(rows, config, tokenizer):
            metrics = objective.validate([batch], 0)
            totals = add(totals, metrics | ({f"loss/{name}": metrics["loss"]} if len(sources) > 1 else {}))
    scores: Scores = {}
    for name, (total, count) in totals.items():
        if name in ("exact_match", "accuracy"):
            scores |= with_interval(name, np.arange(int(count)) < int(total))
        else:
            scores[name] = float(total) / max(float(count), 1)
    if config.form != "ranked":
        scores |= {"perplexity": perplexity(scores["loss"]), "tokens": int(totals["loss"][1])}
    return scores


def rewards_of(example: Example) -> list[float]:
    """One for each answer of a pair, a group or a labelled row."""
    if not example.note:
        return [1, 0]  # chosen, rejected
    return example.note.get("rewards") or [example.note["label"]]


@torch.no_grad()
def score_preferences(model: Transformer, tokenizer: Tokenizer, config: Config, sources: dict[str, Rows]) -> Scores:
    """The loss on each row's best answer, and how often that is likelier than its worst, with no reference model."""
    parts, ranks = [], []
    for batch in (batch for rows in sources.values() for batch in batches(rows, config, tokenizer)):
        moved = batch.to(device_of(model))
        logp = model(moved.ids, moved.targets, lengths=batch.lengths).cpu()
        by_token = logp, batch.targets != IGNORE, tokenizer.byte_counts(batch.ids.numpy(), batch.targets.numpy())
        parts.append([np.bincount(batch.answer.flatten(), np.asarray(values).flatten()) for values in by_token])
        ranks += [rewards_of(example) for example in batch.examples]
    logps, tokens, sizes = np.concatenate(parts, axis=1)  # each with a value for every answer
    firsts = np.cumsum([0, *map(len, ranks[:-1])])
    best, worst = (firsts + [pick(rewards) for rewards in ranks] for pick in (np.argmax, np.argmin))

    good = best[[rewards != [0] for rewards in ranks]]  # a lone answer may be labelled bad
    nats = -logps[good].sum()
    scores: Scores = {"loss": nats / max(tokens[good].sum(), 1)}
    scores["bits_per_byte"] = nats / math.log(2) / max(sizes[good].sum(), 1)
    scores |= {"perplexity": perplexity(scores["loss"]), "tokens": int(tokens[good].sum())}
    if len(bad := np.setdiff1d(best, good)):
        scores["loss_on_bad"] = -logps[bad].sum() / tokens[bad].sum()
    if (differ := best != worst).any():
        best, worst, means = best[differ], worst[differ], logps / np.maximum(tokens, 1)
        scores |= with_interval("accuracy", logps[best] > logps[worst])
        scores["accuracy_per_token"] = np.mean(means[best] > means[worst])
        scores |= {"margin": np.mean(logps[best] - logps[worst]), "pairs": len(best)}
    return scores


def score_rewards(sampler: Sampler, config: Config, prompts: list[Example], samples: int, seed: int) -> Scores:
    """Means over prompts, each of which counts once, with the mean of those of its answers that were scored."""
    rollouts = Rollouts(config, sampler, 32)
    means: dict[str, list[float]] = {}
    cut_off = []
    for start in tqdm(range(0, len(prompts), PROMPTS_AT_ONCE), "sampling", disable=None, leave=False):
        part = prompts[start : start + PROMPTS_AT_ONCE]
        for group in rollouts(part, [(seed, start + row) for row in range(len(part))], samples):
            each = {f"reward/{name}": scores for name, scores in group.scores.items() if len(group.scores) > 1}
            for name, rewards in ({"reward": group.rewards} | each).items():
                if given := [reward for reward in rewards if reward is not None]:
                    means.setdefault(name, []).append(float(np.mean(given)))
            cut_off += group.cut_off
    if "reward" not in means:
        raise UserError(f"no reward scored any of the {len(prompts):,} prompts. Check the columns that it reads")
    scores: Scores = {}
    for name, values in means.items():
        scores |= with_interval(name, np.array(values))
    return scores | {"unscored": len(prompts) - len(means["reward"]), "cut_off": float(np.mean(cut_off))}
