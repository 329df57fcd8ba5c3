"""Saves and restores a run's model, optimizer and `state`. flatlm/models/checkpoint.py defines the format.

The loop pauses only to copy the tensors to the host, and a background thread writes them, one save at a time. If the
copy would take more than BACKGROUND_SHARE of the host's memory, the loop instead waits while the files are gathered and
written one by one.
"""

import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from config_io import to_yaml
from flatlm.common import hardware
from flatlm.common.console import say, warn
from flatlm.common.errors import UserError
from flatlm.common.files import write_text
from flatlm.distributed.engine import Engine
from flatlm.models import checkpoint
from flatlm.models.building import stored_tensors, transform_of
from flatlm.tokenizer import Tokenizer
from flatlm.training.run_folder import RunFolder

State = dict[str, Any]  # `state` in train.py: objects that have a state_dict, by name
BUILT_IN = ("data", "objective", "progress")  # Any other name in `state` is the user's, and is stored under "own".
Slots = dict[str, tuple[Tensor, str | None]]  # key in a file -> (tensor, name of its optimizer state or None)
Files = Iterable[tuple[str, dict[str, Tensor]]]
BACKGROUND_SHARE = 0.25


def weight_files(engine: Engine, is_best: bool) -> dict[str, str]:
    """Return the file names of the raw weights and of their average.

    In checkpoint-best, and with a schedule-free optimizer, model.safetensors holds the weights that validation scores.
    """
    has_average, named = engine.config.optim.ema_decay, engine.optimizer.named
    if has_average and not is_best:
        return {"raw": "model.safetensors", "average": "ema.safetensors"}
    if has_average or (named and named.is_schedule_free):
        return {"raw": "raw.safetensors", "average": "model.safetensors"}
    return {"raw": "model.safetensors"}


def contents(engine: Engine, weights: dict[str, str]) -> list[tuple[str, Slots]]:
    """Return each tensor file's name with its contents. `weights` is as `weight_files` returns it."""
    optimized = {name: p for name, p in engine.trained.items() if p in engine.groups}
    state: Slots = {
        f"{name}/{part}": (p, part)
        for name, p in optimized.items()
        for part in engine.optimizer.state_names(engine.groups[p])
        if part != "average"
    }
    raw: Slots = {
        name: (tensor, None) for name, tensor in transform_of(engine.config).saved_tensors(engine.model).items()
    }
    files = [("optimizer.safetensors", state), (weights["raw"], raw)]
    if engine.config.optim.ema_decay:  # A branch may turn the EMA on, and then starts it from the raw weights.
        averages: Slots = {name: (p, "average") for name, p in optimized.items()}
        files.append((weights.get("average", weights["raw"]), raw | averages))
    if engine.reference:
        files.append(("reference.safetensors", {n: (t, None) for n, t in stored_tensors(engine.reference).items()}))
    return files


def schedule_free_contents(engine: Engine, weights: dict[str, str]) -> list[tuple[str, Slots]]:
    """Return the file of a schedule-free optimizer's averaged weights, which are saved only for evaluation."""
    named = engine.optimizer.named
    if engine.config.optim.ema_decay or not (named and (moved := named.evaluation_weights())):
        return []
    raw = dict(contents(engine, weights))[weights["raw"]]
    return [(weights["average"], {key: (moved.get(tensor, tensor), None) for key, (tensor, _) in raw.items()})]


def as_json(run: RunFolder, values: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Return the contents of state.json, given each object's state_dict. Tensors in them are moved to `tensors`."""
    ours = {name: values[name] for name in BUILT_IN} | {"engine": run.engine.state_dict(), "form": run.config.form}
    own = {name: value for name, value in values.items() if name not in BUILT_IN}
    return checkpoint.to_json(ours | run.metadata | ({"own": own} if own else {}), tensors)


def save(run: RunFolder, state: State, names: list[str]) -> None:
    """Save this step under each of `names`. Every rank must call this, and the main process writes the files."""
    run.wait_for_checkpoint()
    run.engine.raise_if_peer_failed()
    values = {name: thing.state_dict() for name, thing in state.items()}
    save_values(run, values, state["objective"].tokenizer, names, run.engine.is_main)


def save_values(run: RunFolder, values: dict[str, Any], tokenizer: Tokenizer, names: list[str], writes: bool) -> None:
    engine = run.engine
    engine.release()
    slots = {slot for _, file in contents(engine, weight_files(engine, is_best=False)) for slot in file.values()}
    size = sum(4 * getattr(tensor, "ds_numel", tensor.numel()) for tensor, _ in slots)
    in_background = size < BACKGROUND_SHARE * hardware.total_memory(torch.device("cpu"))

    def read(tensor: Tensor, part: str | None) -> Tensor:
        value = engine.read(tensor, part)
        return value.to("cpu", copy=in_background).contiguous() if writes else tensor

    # All ranks must gather in the same way, whatever memory they have.
    if engine.shards_state or engine.shards_weights:
        in_background = engine.broadcast(in_background)
    fetch = functools.cache(read) if in_background else read  # The folders share one copy of each tensor.
    loose: dict[str, Tensor] = {}
    plain = as_json(run, values, loose)

    def gathered(weights: dict[str, str]) -> Files:
        for file, slots in [*contents(engine, weights), *schedule_free_contents(engine, weights)]:
            yield file, {key: fetch(*slot) for key, slot in slots.items()}
        if loose:
            yield checkpoint.STATE_TENSORS, loose

    jobs = []
    for name in names:
        weights = weight_files(engine, name == checkpoint.BEST)
        files = list(gathered(weights)) if in_background or not writes else gathered(weights)
        jobs.append((run.path / name, files, plain | {"weights": weights}))
    if writes and in_background:
        writer = ThreadPoolExecutor(1)
        run.writing = writer.submit(write, run, tokenizer, jobs)
        writer.shutdown(wait=False)
    elif writes:
        write(run, tokenizer, jobs)


def write(run: RunFolder, tokenizer: Tokenizer, jobs: list[tuple[Path, Files, dict[str, Any]]]) -> None:
    def finish(state: dict[str, Any], folder: Path) -> dict[str, Any]:
        write_text(folder / "config.yaml", to_yaml(run.config))
        tokenizer.save(folder)
        return state

    for folder, tensors, state in jobs:
        checkpoint.write(folder, tensors, functools.partial(finish, state))
    jobs.clear()  # This frees the copy's memory.
    checkpoint.prune(run.path, run.config.checkpoint)


def load_tensors(engine: Engine, saved: checkpoint.Checkpoint) -> dict[str, Any]:
    """Load the model and the optimizer, and return the state that was saved with them."""
    progress = saved.state["progress"]
    engine.start_state(updates=progress["step"] - progress["skipped"])
    for file, slots in contents(engine, saved.state["weights"]):
        stored = saved.tensors(file) if file in saved.state["files"] else {}
        for key, (tensor, part) in slots.items():
            if key in stored:
                engine.write(tensor, stored[key](), part)
            elif saved.state["format"] == 1 and stored and not tensor.requires_grad:
                warn(
                    f"{saved.folder} has format 1, which saved no buffers or frozen weights, so {key} is reinitialised"
                )
            else:
                raise UserError(f"{saved.folder / file} has no {key}. To load only the weights, set model.init_from")
    values = checkpoint.from_json(saved.state, saved.state_tensors(), engine.device)
    engine.load_state_dict(values["engine"])
    return values


def check_other_optimizers(run: RunFolder, state: State) -> None:
    """Reject a user's second optimizer if the engine cannot run it, or if checkpoints would not hold its state."""
    engine, saved = run.engine, [thing for thing in state.values() if isinstance(thing, torch.optim.Optimizer)]
    others = {*engine.trained.values()} - engine.groups.keys()
    if (saved or others) and (engine.shards_state or engine.shards_weights):
        raise UserError(f"{engine.name} cannot run a second optimizer. Use DDP, or add its rule to optim.py")
    if others:
        say(f"{sum(p.numel() for p in others):,} of the parameters above are left to an optimizer of your own")
    others -= {p for optimizer in saved for group in optimizer.param_groups for p in group["params"]}

    def refuse_if_unsaved(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if any(p in others for group in optimizer.param_groups for p in group["params"]):
            name = type(optimizer).__name__
            raise UserError(f"checkpoints would not hold the {name} optimizer. Add it to `state` in train.py")

    if others:
        run.cleanup.enter_context(register_optimizer_step_pre_hook(refuse_if_unsaved))


def start_or_resume(run: RunFolder, state: State) -> None:
    """Restore the model, the optimizer and `state` from the run's checkpoint, if any. Then open the run's folder."""
    loader, log, data = state["data"], state["progress"], state["data"].data
    check_other_optimizers(run, state)
    if run.saved:
        values = load_tensors(run.engine, run.saved)
        own = values.get("own", {})
        data.load_state_dict(values["data"], step=run.saved.step, is_branch=run.is_branch)
        for name in (name for name in state if name != "data"):  # in order, since one object may depend on another
            if name in BUILT_IN or name in own:
                state[name].load_state_dict(values[name] if name in BUILT_IN else own[name])
            else:
                say(f"{run.saved.folder} does not hold {name}, so that keeps its initial state")
        if dropped := own.keys() - state.keys():
            warn(f"{run.saved.folder} holds {', '.join(sorted(dropped))}, which `state` in train.py no longer has")
    if not run.saved or (run.is_branch and (run.config.data.start_epoch or run.config.data.start_sample)):
        data.start()
    if run.is_branch:
        run.record["data"] = data.state_dict()  # `data.py --step` needs this if the parent's checkpoint is pruned.
    run.cleanup.callback(loader.close)
    loader.start()
    log.open()
    if run.has_only_best:  # The run was killed before it wrote this step's numbered checkpoint, perhaps a milestone.
        save(run, state, log.checkpoint_names(is_numbered=True))
