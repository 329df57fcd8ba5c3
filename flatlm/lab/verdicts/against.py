"""`ablate.py --against REV`: is the working tree better than a git revision?

This process imports nothing that an experiment edits, so whatever the candidate does costs one trial and no more.
Each side runs audit.py in a process of its own, on its own code.
"""

import argparse
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from flatlm.common import provenance
from flatlm.common.console import say
from flatlm.common.errors import UserError
from flatlm.common.files import ROOT, remove, write_text
from flatlm.lab.sweeps.reports import new_folder
from flatlm.lab.verdicts import ledger
from flatlm.lab.verdicts.sequential import Verdict, judge

DEFAULT_MAX_SEEDS = 6
GRACE, SLOWEST = 60, 5  # the candidate hangs after GRACE seconds and SLOWEST times the baseline's time
ROW_KEYS = ["train.batch_size", "data.seq_len", "data.layout", "data.tokenizer", "data.bpe_vocab_size"]
START = "import runpy, sys; sys.path[0] = sys.argv[1]; runpy.run_path(sys.argv[2], run_name='__main__')"


class BrokenError(Exception):
    """A side failed, or its score cannot be believed. The message is the verdict's reason."""


def git(*arguments: str, env: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=ROOT, env=os.environ | (env or {}), capture_output=True)
    except FileNotFoundError:
        raise UserError("--against needs git, which is not installed") from None
    if done.returncode:
        advice = f"Name a commit of the checkout in {ROOT}. To get one: flatlm new DIR, then git init and commit"
        raise UserError(f"--against: git says {done.stderr.decode(errors='replace').strip()!r}. {advice}")
    return done.stdout.decode(errors="replace").strip()


def check_out(commit: str, scratch: Path) -> Path:
    """Through an index of its own, so the user's is untouched. Returns the folder of that commit's train.py."""
    env = {"GIT_INDEX_FILE": str(scratch / "index")}
    git("read-tree", commit, env=env)
    git("checkout-index", "--all", f"--prefix={scratch / 'baseline'}/", env=env)
    root = scratch / "baseline" / git("rev-parse", "--show-prefix")
    if not (root / "train.py").is_file():
        raise UserError(f"--against: commit {commit[:8]} has no train.py in {ROOT}. Commit this code first")
    return root


class Worker:
    """A process that runs one side's code, for all of its seeds."""

    def __init__(self, root: Path, args: argparse.Namespace, scratch: Path) -> None:
        self.log, self.answer = scratch.with_suffix(".log"), scratch.with_suffix(".json")
        command = [sys.executable, "-c", START, str(root), str(Path(__file__).with_name("audit.py"))]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0)
        settings = {"file": args.config, "overrides": args.set, "trust_code": args.trust_code}
        self.send({"root": str(root), "checkout": str(ROOT), **settings})

    def send(self, message: object) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # it has died, which `ask` reports
            self.process.stdin.write(json.dumps(message).encode() + b"\n")

    def ask(self, method: str, seconds: float | None = None, **arguments: Any) -> Any:
        self.answer.unlink(missing_ok=True)
        self.send([method, arguments, str(self.answer)])
        deadline = time.monotonic() + (seconds or math.inf)
        while not self.answer.exists():
            if time.monotonic() > deadline:
                raise BrokenError(f"it hung: no result in {seconds:.0f} s. If it is only slow, raise --timeout")
            if (status := self.process.poll()) is not None:
                lines = self.log.read_text(encoding="utf-8", errors="replace").strip().splitlines() or [""]
                raise BrokenError(
                    f"it was killed by signal {-status}" if status < 0 else f"it crashed: {lines[-1]:.300}"
                )
            time.sleep(0.05)
        return json.loads(self.answer.read_bytes())

    def close(self) -> None:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self.process.pid).children(recursive=True):
                child.kill()
        self.process.kill()
        self.process.communicate()


def same_terms(baseline: dict[str, Any], candidate: dict[str, Any], equal: str) -> tuple[dict[str, Any], ...]:
    """What to change in each side's config, so that they get one budget and are scored on one text."""
    ours, theirs = baseline["settings"], candidate["settings"]
    both: dict[str, Any] = {}
    if ours["eval.max_batches"] == theirs["eval.max_batches"] and any(ours[k] != theirs[k] for k in ROW_KEYS):
        both["eval.max_batches"] = None  # so many batches would be other text
    budget: dict[str, Any] = {}
    if equal != "nothing" and ours.get("train.minutes"):
        budget["train.minutes"] = ours["train.minutes"]
    elif equal != "nothing" and (baseline["tokens"] != candidate["tokens"] or theirs.get("train.minutes")):
        say(f"the candidate gets the baseline's {baseline['tokens']:,} tokens. --equal nothing leaves it its own")
        budget["train.max_tokens"] = baseline["tokens"]
    return both, both | budget


def refuse_dishonest(run: dict[str, Any]) -> None:
    """What one run's audit shows by itself."""
    if "problem" in run:
        raise BrokenError(run["problem"])
    if run["reported"] is None or not math.isfinite(run["reported"] + run["val_loss"]):
        raise BrokenError("its validation loss is NaN or infinite")
    if run["lookahead"] > 1e-3:
        raise BrokenError(f"it reads future tokens: they move the trained model's logits by {run['lookahead']:.1e}")
    if not math.isclose(run["reported"], run["val_loss"], rel_tol=1e-3 if run["precision"] == "fp32" else 1e-2):
        raise BrokenError(
            f"it reports a loss of {run['reported']:.4f}, but its logits give {run['val_loss']:.4f} on the same "
            "validation tokens: the loss is rescaled, leaves tokens out, or sees its targets"
        )


def refuse_unequal(run: dict[str, Any], baseline: dict[str, Any], equal_tokens: bool) -> None:
    """What it shows beside the baseline's."""
    counts, expected = run["byte_counts"], baseline["byte_counts"]
    slack = 0 if run["tokenizer"] == baseline["tokenizer"] else 100  # a text's first token is not scored
    if sum(abs(a - b) for a, b in zip(counts, expected, strict=True)) > slack:
        what = "fewer" if sum(counts) < sum(expected) else "other"
        sizes = f"{sum(counts):,} bytes, and the baseline on {sum(expected):,}"
        raise BrokenError(f"it is scored on {what} validation tokens: {sizes}")
    natural = baseline["seen"]  # licences, boilerplate and quotations recur in honest data too
    if run["seen"] > natural + natural * (1 - natural) + 0.02:
        shares = f"{run['seen']:.0%} of its n-grams are in the training text, against {natural:.0%} for the baseline"
        raise BrokenError(f"it trains on validation text: {shares}")
    if equal_tokens and run["tokens"] * (1 - 1 / run["steps"]) > 1.05 * baseline["tokens"]:
        raise BrokenError(f"it trained on {run['tokens']:,} tokens, and the baseline on {baseline['tokens']:,}")


class Trial:
    """One comparison. `facts` is what the ledger gets besides the verdict."""

    def __init__(self, args: argparse.Namespace, baseline: Worker, candidate: Worker, commit: str) -> None:
        self.args, self.baseline, self.candidate = args, baseline, candidate
        self.tree = git("rev-parse", f"{commit}^{{tree}}")
        self.plan = self.ask_baseline("describe", changes={})
        if not any(part["use"] == "validation" for part in self.plan["data"]):
            raise UserError("there is no validation data to compare on. Set data.val_fraction")
        self.out_dir = Path(self.plan["settings"]["log.out_dir"]).expanduser().resolve()
        self.folder = new_folder(self.out_dir / "against" / "trial")
        changed = git("diff", "--name-only", "--relative", commit).split()
        name = args.name or ", ".join(changed) or "no tracked file changed"
        self.facts: dict[str, Any] = {"name": name, "against": commit, "config": self.plan["name"]}
        self.facts["folder"] = str(self.folder)
        self.differences: list[float] = []
        write_text(self.folder / "code.diff", provenance.diff_from(commit))

    def ask_baseline(self, method: str, **arguments: Any) -> Any:
        try:
            answer = self.baseline.ask(method, **arguments)
            if method == "run":
                refuse_dishonest(answer)
        except BrokenError as error:
            raise UserError(
                f"there can be no verdict, because of the baseline ({self.args.against}): {error}"
            ) from None
        return answer

    def baseline_run(self, key: str, changes: dict[str, Any], **how: Any) -> dict[str, Any]:
        """From the cache, if it is there."""
        name = f"seed{changes['seed']}-{how['longest']}{'-scanned' * how['scans']}"
        folder = self.out_dir / "against" / f"baseline-{self.tree[:8]}-{key[:8]}" / name
        if not (record := folder / "audit.json").exists():
            say(f"training the baseline, seed {changes['seed']}")
            remove(folder)  # what an interrupted trial left
            write_text(record, json.dumps(self.ask_baseline("run", changes=changes, folder=str(folder), **how)))
        return json.loads(record.read_bytes())

    def run(self) -> Verdict:
        args, most = self.args, self.args.max_seeds or max(DEFAULT_MAX_SEEDS, self.args.seeds)
        looks = range(min(args.seeds, most), most + 1)
        to_start = args.timeout or 10 * GRACE  # it may have to tokenize
        plan = self.candidate.ask("describe", to_start, changes={})
        if cheat := self.candidate.ask("check", args.timeout or 2 * GRACE):
            raise BrokenError(f"check.py fails: {cheat}")
        shared, own = same_terms(self.plan, plan, args.equal)
        key = self.ask_baseline("describe", changes=shared)["key"] if shared else self.plan["key"]
        longest = min(side["settings"]["data.seq_len"] or 128 for side in (self.plan, plan)) // 2
        baselines = []
        for number in range(most):
            seed = self.plan["settings"]["seed"] + number
            how = {"longest": longest, "scans": number == 0}
            baseline = self.baseline_run(key, shared | {"seed": seed}, **how)
            seconds = args.timeout or GRACE + SLOWEST * baseline["seconds"]
            folder = str(self.folder / f"seed{seed}")
            run = self.candidate.ask("run", seconds, changes=own | {"seed": seed}, folder=folder, **how)
            refuse_dishonest(run)
            refuse_unequal(run, baseline, args.equal != "nothing" and "train.minutes" not in own)

            metric = "val_loss" if run["tokenizer"] == baseline["tokenizer"] else "val_bits_per_byte"
            say(f"seed {seed}: {metric} {run[metric]:.4f}, and the baseline's {baseline[metric]:.4f}")
            baselines.append(baseline[metric])
            self.differences.append(run[metric] - baseline[metric])
            self.facts |= {"metric": metric, "baseline": sum(baselines) / len(baselines)}
            if (verdict := judge(self.differences, looks)).is_settled:
                break
        return verdict


def compare(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the verdict as --json holds it."""
    if args.equal == "time":
        raise UserError("--against compares at equal time if the config has a budget in minutes: --set train.minutes=5")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("--against starts its own processes: run it with python, not with a launcher")
    commit = git("rev-parse", "--verify", "--end-of-options", f"{args.against}^{{commit}}")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="flatlm-"))).resolve()
        roots = {"baseline": check_out(commit, scratch), "candidate": ROOT}
        baseline, candidate = (
            cleanup.enter_context(contextlib.closing(Worker(root, args, scratch / side)))
            for side, root in roots.items()
        )
        trial = Trial(args, baseline, candidate, commit)
        try:
            verdict = trial.run()
        except BrokenError as error:
            verdict = Verdict("broken", str(error), seeds=len(trial.differences))
        (trial.folder / "candidate.log").write_bytes(candidate.log.read_bytes())
    figures = f". {trial.facts['metric']} {verdict.figures}; seeds: {verdict.seeds}" if verdict.figures else ""
    say(f"{verdict}{figures}")
    result = verdict._asdict() | trial.facts | {"differences": trial.differences}
    ledger.record_trials(trial.out_dir, [result])
    return result
