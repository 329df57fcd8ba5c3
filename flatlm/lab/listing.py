"""Implements `ablate.py RUN RUN ...`: lists existing runs with their parents, ranks and scores, and compares them."""

import argparse
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from config_io import flatten, load_config
from flatlm.common.console import one_line, say, table, warn
from flatlm.common.errors import UserError, redact
from flatlm.common.files import without_nan
from flatlm.evaluation.scores import read_scores
from flatlm.lab.comparison import Comparison, loss_kind, scored_rows, validation_key
from flatlm.lab.reports import new_folder
from flatlm.lab.sweep import INCIDENTAL, UNFINISHED, Run, folder_named, read_summary
from flatlm.lab.variants import Variant
from flatlm.lab.verdicts import Verdict, score
from flatlm.monitoring.metrics import read_metrics
from flatlm.training.run_folder import read_record

Row = dict[str, Any]
METRICS = ("val_loss", "val_bits_per_byte", "val_reward")
COLUMNS = ("run", "objective", "status", "steps", "parameters", "tokens", *METRICS, "rank", "parent", "scores")
HEADLINES = ("loss", "bits_per_byte", "exact_match", "accuracy", "reward")  # of what eval.py scores on a data file


def run_folders(paths: list[Path]) -> list[Path]:
    """Return the paths that are runs' folders, each once, and name the others."""
    paths = list({path.expanduser().resolve(): path.expanduser() for path in paths}.values())
    folders = [path for path in paths if (path / "config.yaml").is_file() and not (path / "state.json").exists()]
    missing = [path for path in paths if not (path.exists() or path.is_symlink())]
    if missing or not folders:
        raise UserError(f"{(missing or paths)[0]} is not a run. Give runs' folders, as in runs/* or SWEEP/runs/*")
    if others := ", ".join(str(path) for path in paths if path not in folders):
        say(f"skipped, since they are not runs (try SWEEP/runs/* or PIPELINE/*): {others}", error=True)
    return folders


def open_run(folder: Path, name: str, trust_code: bool) -> Run | None:
    """Read a run, unless it has logged no step. One that has not ended is taken as it stands in its metrics.csv."""
    rows, summary = read_metrics(folder), read_summary(folder)
    if not (rows or summary.get("status") == "diverged"):
        return None
    was_resumed = rows and rows[-1]["step"] > summary.get("steps", math.inf)  # since it wrote that summary
    if was_resumed or summary.get("status") in UNFINISHED:
        latest = {name: value for row in rows for name, value in row.items()}
        summary |= {"status": "unfinished", "steps": latest["step"], "tokens": latest["tokens"]}
        summary |= {f"final_{name}": value for name, value in latest.items()}
    config = load_config(folder / "config.yaml")
    config.trust_code = trust_code
    return Run(name, config, folder, summary)


def parent_of(run: Run) -> str | None:
    """Name the checkpoint that a run branched from, or else the model whose weights it started with."""
    record = read_record(run.folder)
    if not (parent := record.get("parent") or record.get("init_from")):
        return run.config.model.init_from and redact(run.config.model.init_from)
    path = Path(parent["run"])
    name = path.name if path.parent == run.folder.resolve().parent else path
    return f"{name}/{parent['checkpoint']} (step {parent['step']})"


def headlines(scores: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    """Return the main figures of one of eval.py's results, by what they were measured on."""
    found, tasks = {scores.get("scored", ""): {name: scores.get(name) for name in HEADLINES}}, scores.get("tasks", {})
    if "centered_mean" in scores:
        part = f"{sum(task['items'] for task in tasks.values()):,} items of {len(tasks)} tasks"
        return found | {part: {"centered mean" if scores.get("core") is None else "CORE": scores["centered_mean"]}}
    for task, metrics in tasks.items():  # These are lm-evaluation-harness's tasks.
        found[task] = {name: value for name, value in metrics.items() if "stderr" not in name}
    return found


def saved_scores(folder: Path) -> list[str]:
    """Return the newest scores for each thing that the run was scored on, with the step of their checkpoint."""
    newest: dict[str, str] = {}
    for entry in read_scores(folder):
        changes = f", with {entry['scores']['with']}" if "with" in entry["scores"] else ""  # by eval.py's --set
        for what, figures in headlines(entry["scores"]).items():
            if text := ", ".join(f"{name} {value:.4f}" for name, value in figures.items() if value is not None):
                newest[what + changes] = f"{text} on {what} (step {entry['step']}{changes})"
    return list(newest.values())


def rank_key(run: Run) -> str:
    """Return a key that the run shares with those that it can be ranked against, which scored the very same tokens."""
    key = [validation_key(run), run.summary.get("tokenizer"), [part["digest"] for part in run.sources("validation")]]
    key += [run.config.data.seq_len] if scored_rows(run) else []
    key += [] if run.config.form in ("text", "chats") else [parent_of(run), run.config.rollout]  # reference, rewards
    return repr(key)


def as_cell(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
    return one_line("; ".join(value) if isinstance(value, list) else value or "")


def list_runs(folders: list[Path], trust_code: bool) -> tuple[list[Row], list[Run]]:
    """Return a row of the table for each folder, and the runs that could be read."""
    names = [folder.resolve().name for folder in folders]
    rows: list[Row] = []
    runs: list[Run] = []
    rankings: dict[str, list[tuple[float, Row]]] = defaultdict(list)
    for folder, name in zip(folders, names if len(set(names)) == len(names) else map(str, folders), strict=True):
        row: Row = {"run": str(folder), "status": "no step logged"}
        rows.append(row)
        try:
            if run := open_run(folder, name, trust_code):
                rivals = rankings[rank_key(run)]
                row |= {key: run.summary.get(key) for key in ("status", "steps", "parameters", "tokens")}
                row |= {metric: run.summary.get(f"final_{metric}") for metric in METRICS}
                row |= {"objective": run.config.objective, "parent": parent_of(run), "scores": saved_scores(folder)}
                loss = score(run.summary, "val_loss") if row["val_reward"] is None else -row["val_reward"]
                if row["status"] != "unfinished" and math.isfinite(loss):
                    rivals.append((loss, row))
                runs.append(run)
        except (UserError, OSError, KeyError, TypeError) as error:  # The last two come from files that were edited.
            warn(f"{folder} cannot be read: {error}")
            row["status"] = "unreadable"
    groups = [group for group in rankings.values() if len(group) > 1]
    for number, group in enumerate(groups, 1):
        for loss, row in group:
            place = 1 + sum(other < loss for other, _ in group)
            row["rank"] = f"{place} of {len(group)}" + f" in group {number}" * (len(groups) > 1)
    return rows, runs


def settings_of(run: Run) -> dict[str, str]:
    """Return a run's settings, with the hashes of its code and its data where it has recorded them."""
    ignored = ("seed", "log.", "checkpoint.", *INCIDENTAL)
    settings = {key: redact(str(value)) for key, value in flatten(run.config).items() if not key.startswith(ignored)}
    files = run.summary.get("files") or {"code": run.summary.get("code")}
    data = {f"{part['use']} tokens of {part['name']}": part["digest"] for part in run.summary.get("data", [])}
    return settings | {name: value[:8] for name, value in (files | data).items() if value}


def as_variants(runs: list[Run]) -> list[Variant]:
    """Group the runs that differ only in their seeds, and note the settings in which the groups differ."""
    groups: dict[Variant, dict[str, str]] = {}
    for run in runs:
        settings = settings_of(run)
        alike = (v for v, known in groups.items() if all(known.get(k, value) == value for k, value in settings.items()))
        if variant := next((v for v in alike if run.config.seed not in v.runs), None):
            variant.name += f", {run.name}"
        else:
            variant = Variant(run.name, (f"run={run.name}",), run.config)
            groups[variant] = settings
        variant.runs[run.config.seed] = run
    for key in dict.fromkeys(key for settings in groups.values() for key in settings):
        if len({settings[key] for settings in groups.values() if key in settings}) > 1:
            for variant, settings in groups.items():
                variant.differences[key] = settings.get(key, "")
    return list(groups)


def compare(args: argparse.Namespace) -> dict[str, Any]:
    """List and compare the runs. Return what --json holds: the verdicts, and the table's rows under `runs`."""
    rows, runs = list_runs(run_folders(args.runs), args.trust_code)
    columns = [name for name in COLUMNS if any(as_cell(row.get(name)) for row in rows)]
    say(table([columns, *([as_cell(row.get(name)) for name in columns] for row in rows)]))
    listed = {"runs": without_nan(rows)}
    if not runs or any(loss_kind(run) != loss_kind(runs[0]) for run in runs):
        say(reason := "not comparable: for verdicts, name runs that have logged a step, and that have the same loss")
        return Verdict("broken", reason)._asdict() | {"comparisons": []} | listed
    folder = new_folder(folder_named(load_config(args.config, args.set), args.name or "comparison"))
    caveats = [f"{run.name} has not finished" for run in runs if run.summary["status"] == "unfinished"]
    return Comparison(as_variants(runs), args.equal).report(folder, caveats) | listed
