"""What happens between steps: scoring held-out data, keeping track of the best score, and writing a sample."""

import dataclasses
import math

import chat
from documents import TRAINED
from objectives import Metrics, add, means
from run import Run


def validate(run: Run) -> dict[str, float]:
    """Scores over all held-out data, and the loss on each source if there are several."""
    totals: Metrics = {}
    for source in run.data.validation:
        for number, batches in enumerate(run.data.validation_batches(source, run.splitter)):
            metrics = run.objective.validate(batches, number)
            totals = add(totals, metrics)
            if len(run.data.validation) > 1:
                totals = add(totals, {f"loss/{source}": metrics["loss"]})
    scores = {f"val_{name}": value for name, value in means(totals, run.engine.gather).items()}
    if "val_bits_per_byte" in scores:
        scores["val_perplexity"] = math.exp(min(scores["val_loss"], 700))
    return scores


def record_scores(run: Run, scores: dict[str, float], scheduled: bool) -> None:
    """Only scheduled validations count towards early stopping, so where a launch ends does not change it."""
    progress, name, sign = run.progress, run.objective.score, 1 if run.objective.higher_is_better else -1
    progress.latest = scores
    if scheduled and (progress.to_beat is None or sign * (scores[name] - progress.to_beat) > run.config.eval.min_delta):
        progress.to_beat, progress.validations_without_gain = scores[name], 0
    elif scheduled:
        progress.validations_without_gain += 1
    if sign * scores[name] > sign * progress.best.get(name, -sign * math.inf):
        progress.best, progress.best_step = scores, progress.step


def sample(run: Run) -> None:
    """Continue the same prompt with the same seed, so that samples differ only by what was learned."""
    config, tokenizer, prompt = run.config, run.tokenizer, run.config.log.sample_prompt
    example = next(iter(run.data.validation.values()), next(iter(run.data.feeds.values())).rows)[0]
    if prompt is not None:
        asks = config.objective != "pretrain" and tokenizer.chats
        ids = chat.encode_prompt(tokenizer, [{"role": "user", "content": prompt}] if asks else prompt)
    elif example.flags is None:
        ids = example.ids[:8].tolist()
    else:
        ids = example.ids[: int((example.flags & TRAINED).argmax()) or None].tolist()
    sampler = dataclasses.replace(run.sampler, temperature=0.8)
    [(completion, _)] = sampler.complete([ids], config.log.sample_tokens, [config.seed])
    run.last_sample = tokenizer.decode(ids + completion)
    run.tracker.sample(run.progress.step, run.last_sample)


def scalars(run: Run) -> dict[str, float]:
    """Parameters of one element, such as a learned temperature."""
    singles = {name: p for name, p in run.engine.trained.items() if getattr(p, "ds_numel", p.numel()) == 1}
    return {f"scalar/{name}": float(run.engine.read(p)) for name, p in singles.items()}
