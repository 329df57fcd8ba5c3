"""How a run ends: summary.json, the plots, and what is said last."""

import json
import re
import shlex
from typing import Any

import hardware
import tracking
from console import say, write_text
from run import Run
from train_cli import invocation


def finish(run: Run, status: str) -> dict[str, Any]:
    progress, plan = run.progress, run.plan
    speed = (progress.steady_tokens or progress.tokens) / (progress.steady_seconds or progress.seconds)
    summary = run.circumstances() | {
        "status": status,
        "folder": str(run.folder),
        "parameters": sum(plan.parameters.values()),
        "steps": progress.step,
        "skipped_steps": progress.skipped,
        "tokens": progress.tokens,
        "first_loss": progress.first_loss,
        "final_loss": progress.last_loss,
        "best_step": progress.best_step,
        "final_val_loss": None,
        "best_val_loss": None,
        **{f"final_{name}": value for name, value in progress.latest.items()},
        **{f"best_{name}": value for name, value in progress.best.items()},
        "wall_clock_sec": run.wall_clock(),
        "tokens_per_sec": speed,
        "flops_per_token": plan.flops_per_token,
        "peak_memory_mb": max(run.engine.gather(hardware.peak_memory_mb(run.engine.device))),
        "planned_memory_mb": plan.memory.total / 2**20,
        "data": run.statistics,
        "tokenizer": run.tokenizer.identity,
    }
    if run.engine.is_main:
        summary["git_commit"] = run.commit
        strict = json.loads(json.dumps(summary), parse_constant=lambda _: None)  # NaN is not JSON
        write_text(run.folder / "summary.json", json.dumps(strict, indent=2))
        if run.config.log.plot and status != "interrupted":
            tracking.plot(run.folder)
    say(closing_words(run, summary))
    return summary


def closing_words(run: Run, summary: dict[str, Any]) -> str:
    config, score = run.config, run.objective.score
    outcome = f"{summary['status']} at step {summary['steps']}, after {summary['wall_clock_sec']:.0f} s"
    if summary["status"] == "interrupted":
        return f"{outcome}. Saved: repeat the command with --resume to continue {run.folder}"
    if score in run.progress.best:
        outcome += f"; best {score} {run.progress.best[score]:.4f}, at step {summary['best_step']}"
    first_word = re.search(r"\w{1,12}", run.last_sample)  # certain to be in the vocabulary
    how = f"--prompt {first_word[0]}" if first_word else ""
    if config.objective != "pretrain" and run.tokenizer.chats:
        how = "--chat"
    lines = [
        run.last_sample and f"--- sample ---\n{run.last_sample}\n--------------",
        outcome,
        config.notice,
        f"plot: {run.folder / 'loss.png'}" if config.log.plot else "",
        f"next: {invocation('generate')} {shlex.quote(str(run.folder))} {how}",
    ]
    return "\n".join(filter(None, lines))
