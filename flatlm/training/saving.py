"""A run's whole state to a checkpoint, and back. checkpoint.py has the format, and how it gets safely to disk."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

import checkpoint
from config_io import to_yaml
from console import UserError, write_text

if TYPE_CHECKING:
    from run import Run

Slots = dict[str, tuple[Tensor, str | None]]  # for each key of a file: a parameter, and which optimizer state if any


def contents(run: "Run", weights: dict[str, str]) -> list[tuple[str, Slots]]:
    """Each tensor file with what it holds. `weights` names the files of the raw weights and of their average."""
    engine, trained = run.engine, run.engine.trained.items()
    state: Slots = {
        f"{name}/{part}": (p, part)
        for name, p in trained
        for part in engine.optimizer.state_names(engine.groups[p])
        if part != "average"
    }
    files: list[tuple[str, Slots]] = [("optimizer.safetensors", state)]
    files.append((weights["raw"], {name: (p, None) for name, p in trained}))
    if run.config.optim.ema_decay:  # a branch may begin an average where there was none
        files.append((weights.get("average", weights["raw"]), {name: (p, "average") for name, p in trained}))
    if run.reference:
        files.append(("reference.safetensors", {name: (p, None) for name, p in run.reference.named_parameters()}))
    return files


def save(run: "Run", best: bool = False) -> None:
    """Every process joins in gathering the tensors, and the main one writes."""
    engine, weights = run.engine, {"raw": "model.safetensors"}
    if run.config.optim.ema_decay:
        weights["average"] = "ema.safetensors"
        if best:  # model.safetensors holds the weights that earned the score
            weights = {"raw": "raw.safetensors", "average": "model.safetensors"}
    engine.release(run.reference)

    def gathered() -> Iterator[tuple[str, dict[str, Tensor]]]:
        for file, slots in contents(run, weights):
            values = ((key, engine.read(*slot)) for key, slot in slots.items())
            yield file, {key: value.cpu().contiguous() for key, value in values if engine.is_main}

    def finish(folder: Path) -> dict[str, Any]:
        write_text(folder / "config.yaml", to_yaml(run.config))
        run.tokenizer.save(folder)
        return {
            "weights": weights,
            "base": run.base,
            "progress": dataclasses.asdict(run.progress) | {"wall_clock": run.wall_clock()},
            "data": run.loader.position,
            "objective": run.objective.state_dict(),
            "engine": engine.state_dict(),
            "statistics": run.statistics,
            "circumstances": run.circumstances(),
        }

    if engine.is_main:
        name = checkpoint.BEST if best else f"checkpoint-{run.progress.step:07d}"
        checkpoint.write(run.folder / name, gathered(), finish)
        checkpoint.prune(run.folder, run.config.checkpoint)
    else:
        list(gathered())


def restore(run: "Run", saved: checkpoint.Checkpoint) -> None:
    run.progress = dataclasses.replace(run.progress, **saved.state["progress"])
    run.engine.start_state(updates=run.progress.step - run.progress.skipped)
    for file, slots in contents(run, saved.state["weights"]):
        stored = saved.tensors(file) if file in saved.state["files"] else {}
        if missing := slots.keys() - stored.keys():
            raise UserError(f"{saved.folder / file} has no {min(missing)}. Take its weights with model.init_from")
        for key, (p, part) in slots.items():
            run.engine.write(p, stored[key](), part)
    run.engine.load_state_dict(saved.state["engine"])
    run.data.load_state_dict(saved.state["data"])
    run.objective.load_state_dict(saved.state["objective"])
