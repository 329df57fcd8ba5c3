"""Ends a run: writes summary.json and the plots, and prints the result and the next command to try."""

import json
import re
import shlex
import time
from pathlib import Path
from typing import Any

from config import Config
from flatlm.common import hardware, named
from flatlm.common.console import invocation, say
from flatlm.common.errors import RunError
from flatlm.common.files import without_nan, write_text
from flatlm.dataset.documents import encoder_class
from flatlm.models.building import is_causal
from flatlm.monitoring import plots
from flatlm.setup.plan import Plan
from flatlm.tokenizer import Tokenizer
from flatlm.training.run_folder import RunFolder
from flatlm.training.train_state import Progress
from loss import Objective


def finish(
    run: RunFolder, plan: Plan, progress: Progress, status: str, objective: Objective, sample: str
) -> dict[str, Any]:
    """Write summary.json and the plots, and return the summary. Raise an error if the run trained almost nothing."""
    has_learned = progress.skipped < progress.step and 2 * progress.failures <= progress.step
    if failed := not has_learned and status not in ("interrupted", "out of time"):
        status = "skipped every step" if progress.skipped >= progress.step else "skipped most steps"
    speed = (progress.steady_tokens or progress.tokens) / (progress.steady_seconds or progress.seconds)
    summary = plan.environment | {
        "status": status,
        "folder": str(run.path),
        "git_commit": run.commit,
        "tokenizer": objective.tokenizer.identity,
        "causal": is_causal(run.config.model),
        "parameters": sum(plan.parameters.values()),
        "active_parameters": sum(plan.parameters.values()) - plan.idle_parameters,
        "non_embedding_parameters": plan.non_embedding_parameters,
        "steps": progress.step,
        "skipped_steps": progress.skipped,
        "tokens": progress.tokens,
        "first_loss": progress.first_loss,
        "final_loss": progress.last_loss,
        "best_step": progress.best_step,
        "final_val_loss": None,
        "best_val_loss": None,
        **{f"initial_{name}": value for name, value in progress.initial.items()},
        **{f"final_{name}": value for name, value in progress.latest.items()},
        **{f"best_{name}": value for name, value in progress.best.items()},
        "wall_clock_sec": progress.wall_clock + time.monotonic() - run.started,
        "tokens_per_sec": speed,
        **plan.mfu(speed),
        "flops_per_token": progress.flops / progress.flop_tokens if progress.flop_tokens else plan.flops_per_token,
        "peak_memory_mb": max(run.engine.gather(hardware.peak_memory_mb(run.engine.device))),
        "planned_memory_mb": plan.memory.total / 2**20,
        "data": plan.statistics,
    }
    if run.engine.is_main:
        write_text(run.path / "summary.json", json.dumps(without_nan(summary), indent=2))
        if run.config.log.plot:
            plots.try_to_plot(run.path)
    if failed:
        run.engine.raise_if_peer_failed()  # A launcher kills the main process as soon as another exits.
        raise RunError(f"the run {status}, so its model has not been trained. {run.path}/train.log says why")
    say(final_message(summary, run.config, objective.score, sample, objective.tokenizer))
    return summary


def final_message(summary: dict[str, Any], config: Config, score: str, sample: str, tokenizer: Tokenizer) -> str:
    folder = Path(summary["folder"])
    outcome = f"{summary['status']} at step {summary['steps']}, after {summary['wall_clock_sec']:.0f} s"
    if summary["status"] == "interrupted":
        command = f"{invocation('train')} --config {shlex.quote(str(folder / 'config.yaml'))} --resume"
        return f"{outcome}. Saved: repeat the command with --resume to continue {folder}, or run\n{command}"
    if (best := summary.get(f"best_{score}")) is not None:
        outcome += f"; best {score} {best:.4f}, at step {summary['best_step']}"
    if (initial := summary.get(f"initial_{score}")) is not None:
        outcome += f"; before training, {initial:.4f}"
    first_word = re.search(r"\w{1,12}", sample)  # The tokenizer is sure to encode a word of the sample.
    word = first_word[0] if first_word else ""
    next_command = encoder_class(config).next_command(config, tokenizer, shlex.quote(str(folder)), word)
    if not all(map(named.is_trusted, config.model.layer_names)):
        next_command += " --trust-code"
    lines = [
        sample and f"--- sample ---\n{sample}\n--------------",
        outcome,
        "This was a short demo, not the real run." if config.is_demo else "",
        f"plot: {folder / 'loss.png'}" if config.log.plot and (folder / "loss.png").exists() else "",
        f"next: {next_command}",
    ]
    return "\n".join(filter(None, lines))
