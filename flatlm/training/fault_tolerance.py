"""Handles what interrupts the training loop: signals, errors, divergence and running out of memory."""

import contextlib
import copy
import json
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from flatlm.common.console import say, warn
from flatlm.common.errors import DivergedError, RunError, UserError, first_line
from flatlm.common.files import locked, write_text
from flatlm.distributed.engine import Engine, PeerError
from flatlm.models import checkpoint
from flatlm.monitoring import plots
from flatlm.optimizers.tensors import local
from flatlm.training import checkpoints
from flatlm.training.checkpoints import BUILT_IN, State
from flatlm.training.log import DIVERGENCE_ADVICE
from flatlm.training.run_folder import RunFolder


@contextlib.contextmanager
def catching_signals(run: RunFolder, on_signal: Callable[[], None]) -> Iterator[None]:
    """Record each stop signal in `run.signals`. A second Ctrl-C stops the run without saving."""
    received, is_main = run.signals, run.engine.is_main

    def note(number: int, frame: object) -> None:
        # A launcher repeats the first Ctrl-C at once, so a second one counts only after 2 seconds.
        if number == signal.SIGINT and received and time.monotonic() - received[0] > 2:
            raise KeyboardInterrupt
        received.append(time.monotonic())
        on_signal()

    names = ["SIGINT", "SIGTERM", "SIGUSR1"] if threading.current_thread() is threading.main_thread() else []
    if names and hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        names.append("SIGHUP")
    before = {number: signal.signal(number, note) for name in names if (number := getattr(signal, name, None))}
    pid = run.path / "pid"  # Launchers do not forward SIGUSR1, so a job script sends it to this process.
    try:
        if is_main:
            write_text(pid, f"{os.getpid()}\n")
        yield
    finally:
        if is_main:
            pid.unlink(missing_ok=True)
        for number, handler in before.items():
            signal.signal(number, handler)


class Snapshot(NamedTuple):
    """Holds the run's state after its last update, so that a failure in the next step can still checkpoint it."""

    values: dict[str, Any]  # the state_dict of each object in `state`, except the log
    buffers: dict[Tensor, Tensor]  # maps each of the model's buffers to a copy
    updates: int  # calls of optimizer.step so far
    norms: list[Tensor]  # the weights' norms, which reveal changes made outside the optimizer, as by SAM
    versions: list[int]  # version counters of the tensors in the user's own state, which are not copied


@torch.no_grad()
def weight_norms(engine: Engine) -> list[Tensor]:
    return list(torch._foreach_norm([local(getattr(p, "ds_tensor", p)) for p in engine.trained.values()]))


def versions(values: dict[str, Any]) -> list[int]:
    """Return the version counter of each tensor in the user's own state. torch raises it on every in-place change."""
    own = [value for name, value in values.items() if name not in BUILT_IN]
    return [leaf._version for leaf in tree_leaves(own) if isinstance(leaf, Tensor)]


def take_snapshot(engine: Engine, state: State) -> Snapshot:
    values = {name: thing.state_dict() for name, thing in state.items() if name != "progress"}
    buffers = {buffer: buffer.clone() for buffer in engine.model.buffers()} if engine.has_own_buffers else {}
    return Snapshot(values, buffers, engine.optimizer.calls, weight_norms(engine), versions(values))


@contextlib.contextmanager
def saving_on_errors_and_signals(run: RunFolder, state: State) -> Iterator[None]:
    """Wrap the training loop. If any rank raises an error, save the last completed step, and stop all ranks.

    A signal raises no error: the log ends the run after the current step, and the loop saves that step as usual.
    """
    engine, log = run.engine, state["progress"]
    if not run.is_open:  # The trial that times train.minutes has no folder to save to.
        yield
        return
    snapshot, own = take_snapshot(engine, state), state.keys() - {*BUILT_IN}
    # A run that failed in validation resumes by passing through that step again, without its update. Keep a copy of the
    # user's state, to undo what the user's code does in that pass.
    restored = copy.deepcopy({name: snapshot.values[name] for name in own if log.progress.unlogged is not None})

    def on_step_begin() -> None:
        nonlocal snapshot
        if own:  # The user's code may have changed its state since the end of the last step.
            snapshot = take_snapshot(engine, state)

    def on_step_end() -> None:
        nonlocal snapshot
        while restored:
            name, value = restored.popitem()
            state[name].load_state_dict(value)
        snapshot = take_snapshot(engine, state)
        if run.writing and run.writing.done():
            run.wait_for_checkpoint()  # This raises an error if the write failed.
        if log.steps_to_warm_up:  # Find unserializable state now, and not at the first checkpoint.
            checkpoints.as_json(run, snapshot.values | {"progress": {}}, {})

    log.on_step_begin, log.on_step_end = on_step_begin, on_step_end
    run.cleanup.enter_context(catching_signals(run, state["data"].stop_retrying))
    try:
        try:
            yield
            run.wait_for_checkpoint()
            engine.raise_if_peer_failed()
        except DivergedError:
            raise
        except Exception as error:
            try_to_rescue(run, state, snapshot, error)
            raise
    except DivergedError as error:
        raise report_divergence(run, error) from None
    finally:
        run.wait_for_checkpoint()  # A process that fails exits without waiting for its threads.


def try_to_rescue(run: RunFolder, state: State, snapshot: Snapshot, error: Exception) -> None:
    try:
        if not rescue(run, state, snapshot, error):
            return
    except DivergedError:
        raise
    except Exception as second:  # After a CUDA error every call raises. Do not hide the original error.
        if first_line(second) != first_line(error):
            warn(f"the last step could not be saved ({first_line(second)})")
        return
    saved = f"Step {state['progress'].progress.step} is saved: continue with --resume"
    if isinstance(error, UserError | RunError):
        error.args = (f"{str(error).rstrip('.')}. {saved}",)
    else:
        say(saved, error=True)


def rescue(run: RunFolder, state: State, snapshot: Snapshot, error: Exception) -> bool:
    """Checkpoint the last completed step, and return whether that was possible."""
    engine, log = run.engine, state["progress"]
    # During a forward or backward pass, the other ranks are blocked in a device collective and cannot be notified.
    is_cut_off = engine.is_in_step or (engine.forward_has_collectives and was_raised_in_a_module(error))
    is_alone = engine.world > 1 and is_cut_off and not isinstance(error, PeerError)
    if engine.optimizer.calls != snapshot.updates or (is_alone and (engine.shards_weights or engine.shards_state)):
        return False
    if not (is_alone or isinstance(error, PeerError)):
        engine.announce_failure(error)
    gather = (lambda mine: [mine]) if is_alone else engine.gather
    engine.evaluation.close()
    has_same_weights = torch.equal(torch.stack(weight_norms(engine)), torch.stack(snapshot.norms))
    if not all(gather(has_same_weights and versions(snapshot.values) == snapshot.versions)):
        return False
    for buffer, before in snapshot.buffers.items():
        buffer.copy_(before)
    log.read(gather)
    if not log.progress.step:
        return False
    run.wait_for_checkpoint()
    values, tokenizer = snapshot.values | {"progress": log.state_dict()}, state["objective"].tokenizer
    if not is_alone:
        checkpoints.save_values(run, values, tokenizer, log.checkpoint_names(is_numbered=True), engine.is_main)
        run.wait_for_checkpoint()
        engine.raise_if_peer_failed()  # A launcher kills every process as soon as one exits.
        return True
    with locked(run.path / ".rescue.lock"):  # Under DDP each rank has the full state. The first to fail saves it.
        if not (run.path / (name := checkpoint.name_of(log.progress.step))).exists():
            checkpoints.save_values(run, values, tokenizer, [name], writes=True)
            run.wait_for_checkpoint()
    return True


def report_divergence(run: RunFolder, error: DivergedError) -> RunError:
    """Write the summary and the plots, and return an error that lists the checkpoints, which are left unchanged."""
    run.wait_for_checkpoint()
    folder = run.path
    kept = ", ".join(path.name for path in [*checkpoint.numbered(folder).values(), *folder.glob(checkpoint.BEST)])
    offer = f"To go back, give --from with one of {kept} in {folder}" if kept else "It has no checkpoint"
    if run.engine.is_main:
        write_text(folder / "summary.json", json.dumps({"status": "diverged", "steps": error.step}))
        if run.config.log.plot:
            plots.try_to_plot(folder)
    run.engine.raise_if_peer_failed()
    advice = f"{DIVERGENCE_ADVICE}. With log.layers=true, sizes.png shows the layer where the trouble begins"
    return DivergedError(f"training diverged: {error}. {offer}. {advice}", error.step)


def was_raised_in_a_module(error: Exception) -> bool:
    return any(isinstance(frame.f_locals.get("self"), nn.Module) for frame, _ in traceback.walk_tb(error.__traceback__))


@contextlib.contextmanager
def out_of_memory_advice() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On a CPU and on MPS, torch raises a plain RuntimeError, so look at the message.
        is_torchs = any(words in str(error) for words in ("out of memory", "allocate memory"))
        if not (is_torchs or isinstance(error, MemoryError)):
            raise
        raise RunError(
            f"out of memory ({first_line(error)}). Lower train.micro_batch_size (results stay the same), data.seq_len "
            "or rollout.chunk_size, set model.activation_checkpointing=true, or use accelerate_configs/fsdp2.yaml"
        ) from None
