"""Scores a model on text, on given completions and on its own samples, and keeps the scores in the run's folder.

Given data is always scored by an objective's `validate`, as in training: the run's own objective, or a standard one.
"""

import itertools
import math
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats
import torch
from tqdm import tqdm

from config import Config
from config_io import applied
from data import Batch, Splitter
from flatlm.common.console import say, warn
from flatlm.common.errors import UserError, first_line, redact
from flatlm.common.files import without_nan
from flatlm.common.running_means import add
from flatlm.dataset.examples import Rows
from flatlm.lab import ledger
from flatlm.layers.head import IGNORE
from flatlm.models.sampling import Sampler
from flatlm.posttrain.rl.rollouts import Rollouts
from flatlm.tokenizer import Tokenizer
from loss import Metrics, NextToken, Objective
from model import Transformer
from objectives import SFT, RewardModel
from pretrained import Pretrained

BATCH_TOKENS = 4096
PROMPTS_AT_ONCE = 256  # The reward functions are called once for this many prompts.
SAVED = "scores.jsonl"  # This file in a run's folder has one line for each evaluation.
Scores = dict[str, Any]
STANDARD: dict[str, type[Objective]] = {"text": NextToken, "chats": SFT, "ranked": RewardModel}  # by the form of data


class Preferences(Objective):
    """Scores pairs, groups and labelled completions by the model's own log-probs, with no reference model."""

    def validate(self, batches: list[Batch], number: int) -> Metrics:
        """Return the loss on each example's best completion, and whether that is likelier than its worst."""
        [batch], totals = batches, {"loss": (0, 0), "bits_per_byte": (0, 0)}
        sizes = self.tokenizer.byte_counts(batch.ids.numpy(), batch.targets.numpy())
        by_token = token_log_probs(self, batch).numpy(), (batch.targets != IGNORE).numpy(), sizes
        completions = zip(*(np.bincount(batch.answer[0], values.flatten()) for values in by_token), strict=True)
        for note in (example.note for example in batch.examples):  # A pair has no note: chosen precedes rejected.
            rewards = note.get("rewards") or [note["label"]] if note else [1, 0]
            own = [next(completions) for _ in rewards]
            (logp, tokens, size), (worst_logp, worst_tokens, _) = own[np.argmax(rewards)], own[np.argmin(rewards)]
            metrics: Metrics = {"loss": (-logp, tokens), "bits_per_byte": (-logp / math.log(2), size)}
            if rewards == [0]:  # This is a single completion that is labelled bad.
                metrics = {"loss_on_bad": metrics["loss"]}
            if max(rewards) > min(rewards):
                metrics["accuracy"] = logp > worst_logp, 1
                metrics["accuracy_per_token"] = logp / max(tokens, 1) > worst_logp / max(worst_tokens, 1), 1
                metrics["margin"] = logp - worst_logp, 1
            totals = add(totals, metrics)
        return totals


def token_log_probs(objective: Objective, batch: Batch) -> torch.Tensor:
    moved = batch.to(objective.device)
    return objective.model(moved.ids, moved.targets, lengths=batch.lengths).float().cpu()


def standard_objective(model: Transformer, tokenizer: Tokenizer, config: Config, sources: dict[str, Rows]) -> Objective:
    """Return the objective that scores this form of data for any model. A batch is one pass of about BATCH_TOKENS."""
    size = max(1, int(BATCH_TOKENS / max(rows.mean_tokens for rows in sources.values())))
    splitter = Splitter.for_run(config, tokenizer, size)
    if splitter.width:  # A short text is not padded to the whole window.
        splitter.width = max(rows.tokens(i) for rows in sources.values() for i in range(len(rows)))
    kind, config = STANDARD.get(str(config.form), Preferences), applied(config, {"train.batch_size": size})
    return kind(config, tokenizer, model, model, model.embedding.weight.device, splitter=splitter)


def batches_of(objective: Objective, rows: Rows) -> Iterator[list[Batch]]:
    """Yield the micro-batches of each batch. The objective sets their sizes, since its noise may depend on those."""
    size = objective.config.train.largest_batch
    for start in tqdm(range(0, len(rows), size), "scoring", disable=None, leave=False):
        examples = [rows[i] for i in range(start, min(start + size, len(rows)))]
        yield objective.splitter.split(examples, len(examples))


def interval(values: np.ndarray) -> list[float] | None:
    """Return a 95% interval for the mean: Wilson's if all values are 0 or 1, and otherwise Student's."""
    if np.isin(values, (0, 1)).all():
        return list(map(float, scipy.stats.binomtest(int(values.sum()), len(values)).proportion_ci(method="wilson")))
    if len(values) < 2:
        return None
    half = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
    return [float(values.mean() - half), float(values.mean() + half)]


def with_interval(name: str, values: np.ndarray) -> Scores:
    return {name: float(values.mean()), f"{name}_interval": interval(values)}


@torch.no_grad()
def validate(objective: Objective, sources: dict[str, Rows]) -> Scores:
    """Return the means of the objective's validation metrics, with a loss for each source if there are several."""
    totals: Metrics = {}
    for name, rows in sources.items():
        for number, batches in enumerate(batches_of(objective, rows)):
            metrics = objective.validate(batches, number)
            totals = add(totals, metrics | ({f"loss/{name}": metrics["loss"]} if len(sources) > 1 else {}))
    scores: Scores = {}
    for name, (total, count) in totals.items():
        if name in ("exact_match", "accuracy"):
            scores |= with_interval(name, np.arange(int(count)) < int(total))
        else:
            scores[name] = float(total) / max(float(count), 1)
    if "bits_per_byte" in scores:
        scores |= {"perplexity": math.exp(min(scores["loss"], 700)), "tokens": int(totals["loss"][1])}
    return scores | ({"pairs": totals["margin"][1]} if "accuracy_per_token" in scores else {})


def score_rewards(sampler: Sampler, config: Config, sources: dict[str, Rows], samples: int, seed: int) -> Scores:
    """Average the rewards over each prompt's scored completions, and then over the prompts."""
    prompts = [rows[row] for rows in sources.values() for row in range(len(rows))]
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
        raise UserError("every reward was None. Check that the data has the columns that the reward functions read")
    scores: Scores = {}
    for name, values in means.items():
        scores |= with_interval(name, np.array(values))
    return scores | {"unscored": len(prompts) - len(means["reward"]), "cut_off": float(np.mean(cut_off))}


@torch.no_grad()
def loss_by_position(objective: Objective, sources: dict[str, Rows]) -> list[Scores]:
    """Bin the loss by how many tokens precede it: at powers of two at first, and then at eighths of the window."""
    length = objective.config.data.row_length
    nats, counts = torch.zeros(2, length, dtype=torch.float64)
    for rows in sources.values():
        for [batch] in batches_of(objective, rows):
            nats[: batch.ids.shape[1]] -= token_log_probs(objective, batch).sum(0)
            counts[: batch.ids.shape[1]] += (batch.targets != IGNORE).sum(0)
    doubling = (2**power for power in range(length.bit_length()) if 2**power < length / 8)
    return [
        {"first": start + 1, "last": stop, "loss": float(nats[start:stop].sum()) / tokens, "tokens": tokens}
        for start, stop in itertools.pairwise(sorted({*doubling, *(length * part // 8 for part in range(9))}))
        if (tokens := int(counts[start:stop].sum()))
    ]


def plot_by_position(models: dict[str, Scores], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "position in the window", "ylabel": "loss"})
    for bins in (scores["by_position"] for scores in models.values()):
        axes.plot([(b["first"] + b["last"]) / 2 for b in bins], [b["loss"] for b in bins], marker="o")
    axes.legend([name.replace("$", r"\$") for name in models])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def save_scores(pretrained: Pretrained, scores: dict[str, Any]) -> None:
    """Append the scores, the checkpoint and this command to scores.jsonl. Do nothing if the model is not from a run."""
    saved = None if pretrained.averaged else pretrained.saved
    if not (saved and (run := saved.run)):
        return
    command = shlex.join(map(redact, ["python", Path(sys.argv[0]).name, *sys.argv[1:]]))
    entry = {"checkpoint": saved.folder.resolve().name, "step": saved.step, "weights": pretrained.file}
    try:
        ledger.append(run, "scores", entry | {"command": command, "scores": without_nan(scores)}, SAVED)
        say(f"the scores are saved in {run / SAVED}", error=True)
    except OSError as error:  # It may be someone else's run, or lie on a read-only disk.
        warn(f"the scores are not saved in {run} ({first_line(error)}). To keep them, add --json FILE")


def read_scores(run: Path) -> list[dict[str, Any]]:
    """Return a run's entries, oldest first. Each has a `time`, `checkpoint`, `step`, `command` and `scores`."""
    entries = ledger.read(run, SAVED) if (run / SAVED).is_file() else []
    return [entry for entry in entries if isinstance(entry.get("scores"), dict)]
