"""A run's tensors and state to a checkpoint, and back. models/checkpoint.py has the format.

The loop pauses only to copy the tensors to the host. A thread writes them, one save at a time. A copy that would take
more than BACKGROUND_SHARE of the host's memory is not made: the loop then waits, and holds one file at a time.
"""

import dataclasses
import functools
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from config import Config
from config_io import to_yaml
from flatlm.common import hardware
from flatlm.common.console import warn
from flatlm.common.errors import UserError
from flatlm.common.files import write_text
from flatlm.distributed.engine import Engine
from flatlm.models import checkpoint, trees
from flatlm.models.building import stored_tensors
from flatlm.posttrain import lora
from flatlm.tokenizer import Tokenizer

Slots = dict[str, tuple[Tensor, str | None]]  # for each key of a file: a tensor, and which optimizer state if any
Files = Iterable[tuple[str, dict[str, Tensor]]]
STATE_TENSORS = "state.safetensors"
BACKGROUND_SHARE = 0.25


@dataclasses.dataclass
class Saver:
    config: Config
    tokenizer: Tokenizer
    engine: Engine  # which holds the model and its optimizer
    reference: nn.Module | None
    writing: Future[None] | None = None

    def __post_init__(self) -> None:
        self.room = self.engine.broadcast(BACKGROUND_SHARE * hardware.total_memory(torch.device("cpu")))

    def weight_files(self, is_best: bool) -> dict[str, str]:
        """In checkpoint-best, and under a schedule-free optimizer, model.safetensors is what validation scores."""
        named = self.engine.optimizer.named
        if self.config.optim.ema_decay and not is_best:
            return {"raw": "model.safetensors", "average": "ema.safetensors"}
        if self.config.optim.ema_decay or (named and named.is_schedule_free):
            return {"raw": "raw.safetensors", "average": "model.safetensors"}
        return {"raw": "model.safetensors"}

    def contents(self, weights: dict[str, str]) -> list[tuple[str, Slots]]:
        """Each tensor file with what it holds. `weights` names the files of the raw weights and of their average."""
        engine = self.engine
        state: Slots = {
            f"{name}/{part}": (p, part)
            for name, p in engine.trained.items()
            for part in engine.optimizer.state_names(engine.groups[p])
            if part != "average"
        }
        raw: Slots = {
            name: (tensor, None)
            for name, tensor in stored_tensors(engine.model).items()
            if not (self.config.lora.rank and lora.is_base(name, tensor))
        }
        files = [("optimizer.safetensors", state), (weights["raw"], raw)]
        if self.config.optim.ema_decay:  # a branch may begin an average where there was none
            averages: Slots = {name: (p, "average") for name, p in engine.trained.items()}
            files.append((weights.get("average", weights["raw"]), raw | averages))
        if self.reference:
            files.append(("reference.safetensors", {n: (t, None) for n, t in stored_tensors(self.reference).items()}))
        return files

    def schedule_free_contents(self, weights: dict[str, str]) -> list[tuple[str, Slots]]:
        """Such an optimizer has its own average, which is written for evaluation and never read back."""
        named = self.engine.optimizer.named
        if self.config.optim.ema_decay or not (named and (moved := named.evaluation_weights())):
            return []
        raw = dict(self.contents(weights))[weights["raw"]]
        return [(weights["average"], {key: (moved.get(tensor, tensor), None) for key, (tensor, _) in raw.items()})]

    def rehearse(self, state: dict[str, Any]) -> None:
        """State that no checkpoint can hold is an error after the first step, not at the first checkpoint."""
        trees.to_json([state, self.engine.state_dict()], {})

    def save(self, state: dict[str, Any], folders: list[Path]) -> None:
        """The same step to each folder. With sharded state, every process must join in. The main one writes."""
        self.wait()
        self.engine.raise_if_peer_failed()
        self.save_as(self.engine.is_main, state, folders)

    def save_as(self, is_writer: bool, state: dict[str, Any], folders: list[Path]) -> None:
        engine = self.engine
        engine.release(self.reference)
        slots = {slot for _, file in self.contents(self.weight_files(is_best=False)) for slot in file.values()}
        in_background = sum(4 * getattr(tensor, "ds_numel", tensor.numel()) for tensor, _ in slots) < self.room

        def read(tensor: Tensor, part: str | None) -> Tensor:
            value = engine.read(tensor, part)
            return value.to("cpu", copy=in_background).contiguous() if is_writer else tensor

        fetch = functools.cache(read) if in_background else read  # one copy serves every folder
        loose: dict[str, Tensor] = {}
        plain = trees.to_json(state | {"engine": engine.state_dict(), "form": self.config.form}, loose)

        def gathered(weights: dict[str, str]) -> Files:
            for file, slots in [*self.contents(weights), *self.schedule_free_contents(weights)]:
                yield file, {key: fetch(*slot) for key, slot in slots.items()}
            if loose:
                yield STATE_TENSORS, loose

        jobs = []
        for folder in folders:
            weights = self.weight_files(folder.name == checkpoint.BEST)
            files = list(gathered(weights)) if in_background or not is_writer else gathered(weights)
            jobs.append((folder, files, plain | {"weights": weights}))
        if is_writer and in_background:
            writer = ThreadPoolExecutor(1)
            self.writing = writer.submit(self.write, jobs)
            writer.shutdown(wait=False)
        elif is_writer:
            self.write(jobs)

    def write(self, jobs: list[tuple[Path, Files, dict[str, Any]]]) -> None:
        def finish(state: dict[str, Any], folder: Path) -> dict[str, Any]:
            write_text(folder / "config.yaml", to_yaml(self.config))
            self.tokenizer.save(folder)
            return state

        for folder, tensors, state in jobs:
            checkpoint.write(folder, tensors, functools.partial(finish, state))
        jobs.clear()  # the copy's memory
        checkpoint.prune(folder.parent, self.config.checkpoint)

    def wait(self) -> None:
        """Until the last save is on disk. If it failed, its error is raised here."""
        writing, self.writing = self.writing, None
        if writing:
            writing.result()

    def raise_if_failed(self) -> None:
        if self.writing and self.writing.done():
            self.wait()

    def restore(self, saved: checkpoint.Checkpoint) -> dict[str, Any]:
        """Load the tensors, and return the state that was saved with them."""
        progress = saved.state["progress"]
        self.engine.start_state(updates=progress["step"] - progress["skipped"])
        for file, slots in self.contents(saved.state["weights"]):
            stored = saved.tensors(file) if file in saved.state["files"] else {}
            for key, (tensor, part) in slots.items():
                if key in stored:
                    self.engine.write(tensor, stored[key](), part)
                elif saved.state["format"] == 1 and stored and not tensor.requires_grad:
                    warn(f"{saved.folder} is from before buffers and frozen weights were saved: {key} starts afresh")
                else:
                    raise UserError(f"{saved.folder / file} has no {key}. Take its weights with model.init_from")
        loose = saved.tensors(STATE_TENSORS) if STATE_TENSORS in saved.state["files"] else {}
        state = trees.from_json(saved.state, loose, self.engine.device)
        self.engine.load_state_dict(state["engine"])
        return state
