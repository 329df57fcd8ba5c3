"""Keeps ledger.jsonl, an append-only log with one line for each verdict and for each evaluation on a test set."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from flatlm.common.console import one_line, say, warn
from flatlm.common.files import locked
from flatlm.lab.reports import new_axes, save

NAME = "ledger.jsonl"
COLOURS = {"better": "tab:green", "worse": "tab:red", "unclear": "tab:gray", "broken": "black"}


def parsed(line: bytes) -> dict[str, Any] | None:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        return None


def read(folder: Path, name: str = NAME) -> list[dict[str, Any]]:
    entries = []
    for number, line in enumerate((folder / name).read_bytes().splitlines(), 1):
        if entry := parsed(line):
            entries.append(entry)
        elif line.strip():
            warn(f"{folder / name}, line {number} is not a JSON object, and is skipped")
    return entries


def append(folder: Path, kind: str, entry: dict[str, Any], name: str = NAME) -> list[dict[str, Any]]:
    """Add an entry, and return all entries of that kind, with this one last."""
    folder.mkdir(parents=True, exist_ok=True)
    line = {"kind": kind, "time": datetime.now(UTC).isoformat(timespec="seconds"), **entry}
    with locked(folder / f".{name}.lock"):
        with (folder / name).open("ab+") as file:
            file.seek(0)
            unterminated = file.read().rpartition(b"\n")[2]
            if parsed(unterminated):
                file.write(b"\n")
            else:  # A kill or a full disk may have torn the last line.
                file.truncate(file.tell() - len(unterminated))
            file.write(json.dumps(line).encode() + b"\n")
        return [entry for entry in read(folder, name) if entry.get("kind") == kind]


def record_test(model: str, scores: dict[str, Any]) -> None:
    """Note that `eval.py --test` has scored this run or checkpoint, and say how often that has happened.

    The ledger is the nearest one above the model, or else a new one beside its run.
    """
    path = Path(model).expanduser().resolve()
    run = path.parent if path.name.startswith("checkpoint-") else path
    fallback = run.parent if run.is_dir() else Path("runs")
    folder = next((parent for parent in run.parents if (parent / NAME).exists()), fallback)
    count = len(append(folder, "test", {"model": model, "scores": scores}))
    say(f"the test set has now been read {'once' if count == 1 else f'{count} times'}: see {folder / NAME}", error=True)


def record_trial(folder: Path, trial: dict[str, Any]) -> None:
    """Add a verdict, with its `name`, `config`, `metric`, and the `baseline`'s mean score."""
    plot(trials := append(folder, "trial", trial), folder / "ledger.png")
    say(f"trial {len(trials)} of {folder / NAME}; its plot is ledger.png")


def plot(trials: list[dict[str, Any]], path: Path) -> None:
    """Plot the trials of the last one's config and metric: each candidate with its interval, and its baseline."""
    numbered = [(number, t) for number, t in enumerate(trials, 1) if t.get("config") == trials[-1].get("config")]
    metric = next((t["metric"] for _, t in reversed(numbered) if "metric" in t), "val_loss")
    numbered = [(number, t) for number, t in numbered if t.get("metric", metric) == metric]
    axes = new_axes(xlabel="trial", ylabel=metric)
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    scored = [(number, t["baseline"]) for number, t in numbered if t.get("baseline") is not None]
    axes.step([x for x, _ in scored], [y for _, y in scored], where="mid", color="black", linewidth=1, label="baseline")
    for number, trial in numbered:
        style = {"color": COLOURS[trial["verdict"]], "label": trial["verdict"]}
        if trial.get("difference") is None:  # along the top edge
            axes.plot(number, 0.97, "x", transform=axes.get_xaxis_transform(), **style)
            continue
        score = trial["baseline"] + trial["difference"]
        margin = trial["interval"][1] - trial["difference"] if trial["interval"] else None
        axes.errorbar(number, score, margin, fmt="o", markersize=4, **style)
        if trial["verdict"] == "better":
            place = {"xy": (number, score + (margin or 0)), "rotation": 90, "ha": "center", "va": "bottom"}
            axes.annotate(f" {one_line(trial['name']):.24}", fontsize="small", parse_math=False, **place)
    save(axes, path)
