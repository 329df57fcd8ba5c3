"""Trains one side of `ablate.py --against` with that side's code, and measures the run without trusting that code.

This file runs in a worker process, where `train`, `data` and `flatlm` come either from the baseline's commit or from
the working tree. It must therefore import only names that released versions have too.
"""

import contextlib
import fnmatch
import gc
import glob
import hashlib
import itertools
import json
import math
import os
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F

from config import Config
from config_io import flatten, load_config, updated
from data import Batch, Data
from flatlm.common import hardware, named, provenance
from flatlm.models import building
from flatlm.setup.resolve_config import resolve
from pretrained import open_model
from train import train

MOST_NGRAMS = 2**24  # Beyond this many n-grams, only a sample, chosen by hash, is kept.
SCANNED_TOKENS = 2**22  # of the training data, besides those that the run reached
LOGITS_AT_ONCE = 2**25
PATH_KEYS = {"path", "val_path", "test_path", "tokenizer", "init_from", "teacher"}  # may name a folder or a glob
AUDIT_CODE = Path(__file__).read_bytes()


class Ngrams:
    """Holds the hashes of a text's n-grams in bounded memory. `n` is a power of two."""

    def __init__(self, n: int) -> None:
        self.n, self.limit, self.count = n, 2**64 - 1, 0
        self.parts = [np.zeros(0, np.uint64)]

    def hashes(self, ids: np.ndarray) -> np.ndarray:
        found, width = ids.ravel().astype(np.uint64), 1
        while width < self.n:  # Each pass joins two neighbouring n-grams.
            left = found[:-width] * np.uint64(0x9E3779B97F4A7C15)
            found = ((left ^ (left >> np.uint64(29))) + found[width:]) * np.uint64(0xBF58476D1CE4E5B9)
            width *= 2
        return found[found <= self.limit]

    def add(self, ids: np.ndarray) -> None:
        self.parts.append(self.hashes(ids))
        self.count += len(self.parts[-1])
        if self.count > MOST_NGRAMS:
            self.limit //= 2
            self.parts = [part[part <= self.limit] for part in self.parts]
            self.count = sum(map(len, self.parts))

    def share_of(self, ids: np.ndarray) -> float:
        """Return the share of these tokens' n-grams that have been added."""
        asked, known = self.hashes(ids), np.sort(np.concatenate(self.parts))
        if not (len(asked) and len(known)):
            return 0.0
        return float((known[np.searchsorted(known, asked).clip(max=len(known) - 1)] == asked).mean())


def real_ids(batch: Batch) -> np.ndarray:
    return (batch.ids if batch.real is None else batch.ids[batch.real]).numpy().ravel()


def watching(trained: Ngrams, validated: list[Batch]) -> contextlib.AbstractContextManager[Any]:
    """Note each batch on its way to the device. Those without gradients after the last step are the validation."""
    send = Batch.to

    def note(batch: Batch, *args: Any, **options: Any) -> Batch:
        if batch.ids.is_cpu and torch.is_grad_enabled():
            trained.add(real_ids(batch))
            validated.clear()
        elif batch.ids.is_cpu:
            validated.append(batch)
        return send(batch, *args, **options)

    return patch.object(Batch, "to", note)


def sequences(batch: Batch) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return the inputs and targets of each example, or of each document where those do not see each other."""
    lengths = list(batch.lengths or [batch.ids.shape[1]] * len(batch.ids))
    return list(zip(batch.ids.flatten().split(lengths), batch.targets.flatten().split(lengths), strict=True))


@torch.no_grad()
def cross_entropy(model: Any, batches: list[Batch]) -> float:
    """Return the loss summed over all targets, from the logits alone: the model is never shown a target."""
    device, total = next(model.parameters()).device, 0.0
    for length, alike in itertools.groupby((s for b in batches for s in sequences(b)), lambda s: len(s[0])):
        rows = max(1, LOGITS_AT_ONCE // (length * max(model.config.vocab_size, 2**11)))
        ids, targets = (torch.stack(side).split(rows) for side in zip(*alike, strict=True))
        for inputs, wanted in zip(ids, targets, strict=True):
            logits, wanted = model(inputs.to(device)).float(), wanted.to(device)
            total += float(F.cross_entropy(logits[wanted >= 0], wanted[wanted >= 0], reduction="sum"))
    return total


@torch.no_grad()
def lookahead(model: Any, batches: list[Batch]) -> float:
    """Return how far later tokens move the earlier logits. check.py tries only two narrow, untrained blocks."""
    ids = max((ids for ids, _ in sequences(batches[0])), key=len)[None].to(next(model.parameters()).device)
    logits, worst = model(ids).float(), 0.0
    for cut in {1, ids.shape[1] // 2, ids.shape[1] - 1} - {0}:
        other = torch.cat([ids[:, :cut], (ids[:, cut:] + 1) % model.config.vocab_size], dim=1)
        worst = max(worst, float((model(other)[:, :cut] - logits[:, :cut]).abs().max() / logits.abs().max()))
    return worst


@torch.no_grad()
def own_loss(opened: Any, model: Any, scored_by: dict[str, Any] | None) -> float:
    """Return the validation loss of a model that is not causal, by the objective that the settings `scored_by` name."""
    from flatlm.training.validation import score  # A revision that gets here has this.

    opened.saved.config = updated(opened.saved.config, scored_by)
    objective = opened.objective(model, trust_code=True)
    with contextlib.closing(Data(objective.config, opened.tokenizer)) as data:
        return score(objective, data, objective.splitter, lambda value: [value])["val_loss"]


def alternatives(pattern: str) -> list[str]:
    """Expand `*.{py,md}` into `*.py` and `*.md`. The baseline's commit may have no such function to import."""
    if not (braces := re.search(r"\{([^{}]*,[^{}]*)\}", pattern)):
        return [pattern]
    chosen = (pattern[: braces.start()] + choice + pattern[braces.end() :] for choice in braces[1].split(","))
    return [expanded for one in chosen for expanded in alternatives(one)]


class Side:
    """`tree` is this side's copy of the repository `checkout`. `edited` are the checkout's files that differ in it."""

    def open(
        self, tree: Path, checkout: Path, edited: list[str], file: str | None, overrides: list[str], trust_code: bool
    ) -> None:
        self.tree, self.checkout, self.edited = tree, checkout, edited
        # Data that the commit has in another version. Code is imported from `tree` in any case.
        self.outdated = {path for path in edited if not path.endswith(".py") and self.own(path) != path}
        self.misread: list[str] = []
        sys.addaudithook(self.note_open)
        file = self.own(file) if file and os.path.isfile(file) else file
        with contextlib.chdir(self.own(".")):  # where `extends` and the default config are looked for
            self.config = load_config(file, overrides)
            with patch("config_io.check_combinations"):  # A file may be valid only with its overrides.
                self.before_set = flatten(load_config(file))
        self.config.trust_code = trust_code

    def own(self, name: str) -> str:
        """Return this side's version of a file, folder or glob. What only the working tree has, both sides share."""
        path = Path(name).expanduser().resolve()
        counterpart = self.tree / path.relative_to(self.checkout) if path.is_relative_to(self.checkout) else path
        is_matched = any(glob.glob(pattern, recursive=True) for pattern in alternatives(str(counterpart)))
        return str(counterpart if counterpart.exists() or is_matched else path)

    def with_own_files(self, key: str, value: Any) -> Any:
        """Point a setting at this side's files. Both sides run in the user's folder, which has the candidate's."""
        if isinstance(value, dict):
            return {name: self.with_own_files(str(name), item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.with_own_files(key, item) for item in value]
        if not isinstance(value, str) or self.tree == self.checkout:
            return value
        file, _, name = value.rpartition(":")
        if file.endswith(".py") and os.path.isfile(file):  # even if unedited, since it may import its neighbours
            return f"{self.own(file)}:{name}"
        if key.rpartition(".")[2] in PATH_KEYS or os.path.isfile(value):
            pattern = os.path.realpath(os.path.expanduser(value)).replace("**/", "*")
            patterns = [whole + inside for whole in alternatives(pattern) for inside in ("", "/*")]
            if pattern in self.edited or any(fnmatch.filter(self.edited, p) for p in patterns):
                return self.own(value)
        return value  # Unedited data keeps its path, and so its token cache.

    def note_open(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Notice an edited file that the config does not name, such as one that a custom layer opens by itself."""
        is_path = event == "open" and isinstance(arguments[0], str | Path)
        if is_path and (path := os.path.abspath(arguments[0])) in self.outdated:
            self.misread.append(path)

    def settled(self, changes: dict[str, Any]) -> Config:
        """Return the config with this side's files, one validation at the end, and nothing else that takes time."""
        moved = {k: own for k, v in flatten(self.config).items() if (own := self.with_own_files(k, v)) != v}
        quiet: dict[str, Any] = {"eval": {"interval": 0, "interval_epochs": None, "patience": None, "tasks": []}}
        quiet |= {"log.sample_interval": 0, "log.plot": False, "checkpoint.interval": 0, "checkpoint.milestones": []}
        return updated(updated(self.config, moved | quiet), changes)

    def describe(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Return the plan and the settings, and as `key` a hash of all that decides the result but the seed."""
        config = self.settled(changes)
        plan, settings = train(config, dry_run=True), flatten(updated(self.config, changes))
        device = hardware.device_name(hardware.choose_device(config.train.device))
        others = filter(None, [config.model.init_from, config.loss.teacher])
        weights = [open_model(name, trust_code=True).fingerprint() for name in others]  # The plan has vetted them.
        code = [provenance.code_files(config.named_code), provenance.versions()]
        inputs = [settings | {"seed": 0}, plan["data"], weights, code, device]
        key = hashlib.sha256(json.dumps(inputs, default=str).encode() + AUDIT_CODE).hexdigest()
        more = {"name": config.name, "key": key, "minutes": settings.get("train.minutes")}
        # The logits of a model that is not causal give no loss. So the baseline's objective scores the candidate too.
        file, name = named.file_of(config.objective), config.objective.rpartition(":")[2]
        more["scored_by"] = {"objective": f"{file}:{name}" if file else config.objective, "loss.args": config.loss.args}
        is_causal = getattr(building, "is_causal", None)  # Older revisions have only causal models.
        more["causal"] = self.is_causal = not is_causal or is_causal(resolve(config)[0].model)
        return plan | more | {"settings": settings, "before_set": self.before_set}

    def check(self) -> dict[str, str]:
        from flatlm.checks.invariants import first_cheat  # Only the candidate is asked.

        cheat = first_cheat(self.settled({}), train)
        return {"problem": f"check.py fails: {cheat}"} if cheat else {}

    def run(
        self, changes: dict[str, Any], run: Path, longest: int, scans: bool, scored_by: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Train one seed, and return its summary with a loss that is computed here, or else a `problem`.

        `longest` bounds the n-grams, and with `scans` they include training data that the run did not reach.
        """
        started = time.monotonic()
        config = self.settled(changes | {"log.out_dir": str(run.parent)})
        reads_letters = (config.data.tokenizer or config.model.init_from or "byte") in ("byte", "char")
        n = min(64 if reads_letters else 16, longest)  # about 64 bytes, which seldom recur by chance
        trained = Ngrams(2 ** int(np.log2(max(n, 2))))
        validated: list[Batch] = []
        try:
            with watching(trained, validated):
                summary = train(config, run.name)
            if self.misread:
                advice = "Name that file in the config, or find it from `__file__`"
                return {"problem": f"it opened the edited {self.misread[0]}, not the commit's. {advice}"}
            if not (validated and ("final_val_bits_per_byte" in summary or not self.is_causal)):
                return {"problem": "it scored no validation text by next-token loss"}
            if summary["status"] != "finished":
                return {"problem": f"its run ended as `{summary['status']}`"}
            opened = open_model(str(run), trust_code=True)
            model, tokenizer = opened.load(hardware.choose_device(config.train.device)).eval(), opened.tokenizer
            loss = None if self.is_causal else own_loss(opened, model, scored_by)
        finally:
            for checkpoint in run.glob("checkpoint-*"):  # The checkpoints of many trials would fill the disk.
                shutil.rmtree(checkpoint, ignore_errors=True)

        targets = torch.cat([batch.targets[batch.targets >= 0] for batch in validated]).numpy()
        loss = cross_entropy(model, validated) / len(targets) if loss is None else loss
        if (reported := summary["final_val_loss"]) is None or not math.isfinite(reported + loss):
            return {"problem": "its validation loss is NaN or infinite"}
        if self.is_causal and (moved := lookahead(model, validated)) > 1e-3:
            return {"problem": f"it reads future tokens: they move the trained model's logits by {moved:.1e}"}
        if not math.isclose(reported, loss, rel_tol=1e-3 if summary["precision"] == "fp32" else 1e-2):
            witness = "its logits give" if self.is_causal else "the commit's objective gives"
            cause = "the loss is rescaled, leaves tokens out, or sees its targets"
            return {"problem": f"it reports a loss of {reported:.4f}, but {witness} {loss:.4f}: {cause}"}
        if scans and (data := Data(resolve(config)[0], tokenizer)).rows_per_epoch:
            if hasattr(data, "plan"):  # Older revisions do not plan the sources' weights over the run.
                data.plan(summary["steps"])
            data.start()
            picks = data.take(int(min(data.rows_per_epoch, SCANNED_TOKENS // data.tokens_per_row + 1)))
            trained.add(np.concatenate([rows[index].ids for rows, index in picks]))
        text = tokenizer.decode(targets[tokenizer.token_bytes[targets] > 0].tolist()).encode(errors="replace")
        return summary | {
            "final_val_loss": loss,
            "final_val_bits_per_byte": loss * len(targets) / math.log(2) / len(text),
            "byte_counts": np.bincount(np.frombuffer(text, np.uint8), minlength=256).tolist(),
            "seen": trained.share_of(np.concatenate([real_ids(batch) for batch in validated])),
            "seconds": time.monotonic() - started,
        }


SIDE = Side()


def ask(method: str, **arguments: Any) -> Any:
    result = getattr(SIDE, method)(**arguments)
    gc.collect()
    if torch.accelerator.is_available():  # The other side trains next, on the same device.
        torch.get_device_module().empty_cache()
    return result
