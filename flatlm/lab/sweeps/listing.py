"""Prints the first table of `ablate.py RUN RUN ...`: the runs, with their parents, rankings and saved scores."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from flatlm.common.console import one_line, say, table, warn
from flatlm.common.errors import UserError, redact
from flatlm.evaluation.scores import read_scores
from flatlm.lab.sweeps.variants import Variant, open_run
from flatlm.monitoring.metrics import read_metrics
from flatlm.training.run_folder import read_record

Row = dict[str, Any]
METRICS = ("val_loss", "val_bits_per_byte", "val_reward")
COLUMNS = ("run", "objective", "status", "steps", "parameters", "tokens", *METRICS, "rank", "parent", "scores")
HEADLINES = ("loss", "bits_per_byte", "exact_match", "accuracy", "reward")  # of what eval.py scores on rows


def only_runs(paths: list[Path]) -> list[Path]:
    """Return the paths that are runs' folders, each once, and name the others."""
    paths = list({path.expanduser().resolve(): path.expanduser() for path in paths}.values())
    if missing := [path for path in paths if not (path.exists() or path.is_symlink())]:
        raise UserError(f"there is no folder {missing[0]}. Give the folders of runs, as in runs/*, or use --vary")
    runs = [path for path in paths if (path / "config.yaml").is_file() and not (path / "state.json").exists()]
    others = ", ".join(str(path) for path in paths if path not in runs)
    if not runs:
        raise UserError(
            f"there is no run among {others}. Give the folders of runs, as in runs/* or SWEEP/runs/*, or use --vary"
        )
    if others:
        say(
            f"skipped, since they are not runs (try SWEEP/runs/* or PIPELINE/*): {others}",
            error=True,
        )
    return runs


def parent_of(folder: Path, init_from: str | None) -> str | None:
    """Name the checkpoint that a run branched from, or else the model whose weights it started with."""
    record = read_record(folder)
    if not (parent := record.get("parent") or record.get("init_from")):
        return init_from and redact(init_from)
    run = Path(parent["run"])
    return (
        f"{run.name if run.parent == folder.resolve().parent else run}/{parent['checkpoint']} (step {parent['step']})"
    )


def headlines(scores: dict[str, Any]) -> dict[str, str]:
    """Return the main figures of a saved entry, by what they were measured on."""
    found, tasks = {}, scores.get("tasks", {})
    if figures := [f"{name} {scores[name]:.4f}" for name in HEADLINES if scores.get(name) is not None]:
        found[scores["scored"]] = f"{', '.join(figures)} on {scores['scored']}"
    if scores.get("core") is not None:
        found["CORE"] = f"CORE {scores['core']:.4f}"
    elif "centered_mean" in scores:
        part = f"{sum(task['items'] for task in tasks.values()):,} items of {len(tasks)} tasks"
        found[part] = f"centered mean {scores['centered_mean']:.4f} on {part}"
    else:  # lm-evaluation-harness's tasks
        for task, metrics in tasks.items():
            shown = [
                f"{name} {value:.4f}" for name, value in metrics.items() if value is not None and "stderr" not in name
            ]
            found[task] = f"{', '.join(shown)} on {task}"
    return found


def saved_scores(folder: Path) -> list[str]:
    """Return the newest scores for each thing that the run was scored on, with the step of their checkpoint."""
    newest: dict[str, str] = {}
    for entry in read_scores(folder):
        changes = f", with {entry['scores']['with']}" if "with" in entry["scores"] else ""  # by eval.py's --set
        for what, text in headlines(entry["scores"]).items():
            newest[what + changes] = f"{text} (step {entry['step']}{changes})"
    return list(newest.values())


def describe_run(folder: Path, trust_code: bool) -> tuple[Row, str | None]:
    """Return a run's row, and a key that it shares with the runs that it can be ranked against."""
    config, outcome = open_run(folder)
    config.trust_code, summary = trust_code, outcome.summary
    row: Row = {"run": str(folder), "objective": config.objective}
    row |= {name: summary.get(name) for name in ("status", "steps", "parameters", "tokens")}
    row |= {name: summary.get(f"final_{name}") for name in METRICS}
    row |= {"parent": parent_of(folder, config.model.init_from), "scores": saved_scores(folder)}
    variant = Variant(folder.name, (), config, outcomes={config.seed: outcome})
    digests = [part["digest"] for part in summary.get("data", []) if part["use"] == "validation"]
    key = [variant.comparison_key(), summary.get("tokenizer"), digests]
    key += [variant.validation_rows, config.data.seq_len] if variant.validation_rows else []
    key += [] if config.form in ("text", "chats") else [row["parent"], config.rollout]  # the reference, the rewards
    return row, repr(key) if summary["status"] != "unfinished" and math.isfinite(badness(row)) else None


def badness(row: Row) -> float:
    """Return the figure that runs are ranked by, of which less is better. It is NaN if the run has none."""
    if row["val_reward"] is not None:
        return -row["val_reward"]
    return math.nan if row["val_loss"] is None else row["val_loss"]


def as_lines(rows: list[Row]) -> list[list[str]]:
    """Return the table's cells, without empty columns. Each further score of a run gets a line of its own."""

    def cell(value: Any) -> str:
        if isinstance(value, int | float):
            return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
        return one_line(value or "")

    columns = [name for name in COLUMNS if any(row.get(name) not in (None, []) for row in rows)]
    lines: list[Row] = []
    for row in rows:
        first, *others = row.get("scores") or [None]
        lines += [row | {"scores": first}, *({"scores": other} for other in others)]
    return [columns, *([cell(line.get(name)) for name in columns] for line in lines)]


def list_runs(paths: list[Path], trust_code: bool) -> list[Row]:
    """Print the table, and return its rows. Only a run that could be read has an `objective`."""
    rows, groups = [], defaultdict(list)
    for folder in only_runs(paths):
        row: Row = {"run": str(folder), "status": "no step logged"}
        try:
            if (folder / "summary.json").exists() or read_metrics(folder):
                row, key = describe_run(folder, trust_code)
                groups[key].append(row)
        except (UserError, OSError, KeyError, TypeError) as error:  # The last two come from files that were edited.
            warn(f"{folder} cannot be read: {error}")
            row["status"] = "unreadable"
        rows.append(row)
    ranked = [group for key, group in groups.items() if key and len(group) > 1]
    for number, group in enumerate(ranked, 1):
        for row in group:
            place = 1 + sum(badness(other) < badness(row) for other in group)
            row["rank"] = f"{place} of {len(group)}" + f" in group {number}" * (len(ranked) > 1)
    say(table(as_lines(rows)))
    if ranked:
        say("Runs that have ended are ranked among those with the same validation tokens and loss, regardless of cost.")
    return rows
