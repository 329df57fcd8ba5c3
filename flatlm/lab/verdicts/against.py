"""`ablate.py --against REV`: is the working tree better than a git revision?

This process imports nothing that an experiment edits, so whatever the candidate does costs one trial and no more.
Each side runs audit.py in a process of its own, on its own code.
"""

import argparse
import contextlib
import json
import math
import os
import shlex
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
from flatlm.common.errors import UserError, redact
from flatlm.common.files import ROOT, remove, write_text
from flatlm.common.lock import locked
from flatlm.lab.sweeps.reports import new_folder
from flatlm.lab.verdicts import ledger
from flatlm.lab.verdicts.costs import Cost, equal_budget, unequal_cost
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
    return os.fsdecode(done.stdout).removesuffix("\n")


def listed(top: Path, command: str, *arguments: str) -> list[str]:
    """Return the paths that a git command lists, relative to the top of the repository."""
    return git("-C", str(top), command, "-z", *arguments).split("\0")[:-1]


def check_out(commit: str, top: Path, copy: Path) -> None:
    """Write the commit's files into `copy`, through an index of its own, so that the user's is untouched."""
    env = {"GIT_INDEX_FILE": str(copy.with_name("index"))}
    git("read-tree", commit, env=env)
    git("-C", str(top), "checkout-index", "--all", f"--prefix={copy}/", env=env)
    if not (copy / ROOT.relative_to(top) / "train.py").is_file():
        raise UserError(f"--against: commit {commit[:8]} has no train.py in {ROOT}. Commit this code first")
    for name in listed(top, "ls-files", "--others", "--ignored", "--exclude-standard", "--directory"):
        link = copy / name  # what git ignores, such as large data, belongs to both sides
        if link.parent.is_dir() and link.name != "__pycache__" and not link.exists():
            link.symlink_to(top / name)


class Worker:
    """A process that runs the code in `root`, for all of one side's seeds. `side` holds the arguments of audit.Side."""

    def __init__(self, root: Path, scratch: Path, **side: Any) -> None:
        self.log, self.answer = scratch.with_suffix(".log"), scratch.with_suffix(".json")
        audit = Path(__file__).with_name("audit.py")
        command = [sys.executable, "-c", START, str(root), str(audit), str(os.getpid()), str(scratch.parent)]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0)
        self.send(side)

    def output(self) -> str:
        return redact(self.log.read_text(encoding="utf-8", errors="replace"))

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
                lines = self.output().strip().splitlines() or [""]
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
    budget = equal_budget(candidate, baseline, equal)
    if any(theirs.get(key) != value for key, value in budget.items()):
        say(f"the candidate's budget is set to cost the baseline's {equal}. --equal nothing leaves it its own")
    return both, both | budget


def refuse_hidden_edits(baseline: dict[str, Any], candidate: dict[str, Any]) -> None:
    """--set applies to both sides, so it could undo the very edit that is to be judged."""
    for key, edited in candidate["before_set"].items():
        is_edited = baseline["before_set"].get(key, edited) != edited and not key.startswith(("log.", "checkpoint."))
        if is_edited and baseline["settings"][key] == candidate["settings"][key]:
            raise BrokenError(
                f"{key} was edited, but --set overrides it on both sides. Leave it out of --set, or add "
                + shlex.quote(f"--candidate={key}={edited if isinstance(edited, str) else json.dumps(edited)}")
            )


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


def refuse_unequal(run: dict[str, Any], baseline: dict[str, Any], equal: str) -> None:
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
    if reason := unequal_cost(Cost(*run["cost"]), Cost(*baseline["cost"]), equal):
        raise BrokenError(reason)


class Trial:
    """One comparison. `facts` is what the ledger gets besides the verdict."""

    def __init__(self, args: argparse.Namespace, baseline: Worker, candidate: Worker, commit: str, name: str) -> None:
        self.args, self.baseline, self.candidate = args, baseline, candidate
        self.tree = git("rev-parse", f"{commit}^{{tree}}")
        self.plan = self.ask_baseline("describe", changes={})
        if not any(part["use"] == "validation" for part in self.plan["data"]):
            raise UserError("there is no validation data to compare on. Set data.val_fraction")
        if args.equal == "time" and not self.plan["minutes"]:
            raise UserError("--against needs a budget in time for --equal time. Add --seconds 300")
        self.out_dir = Path(self.plan["settings"]["log.out_dir"]).expanduser().resolve()
        self.folder = new_folder(self.out_dir / "against" / "trial")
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
            problem = f"there can be no verdict, because of the baseline ({self.args.against}): {error}"
            if self.args.set and method == "describe":
                problem += "\nA setting that only the working tree knows goes after --candidate, not after --set"
            raise UserError(problem) from None
        return answer

    def baseline_run(self, key: str, changes: dict[str, Any], **how: Any) -> dict[str, Any]:
        """Return its audit, from the cache if it is there. If another trial is training it, wait for that."""
        name = f"seed{changes['seed']}-{how['longest']}{'-scanned' * how['scans']}"
        folder = self.out_dir / "against" / f"baseline-{self.tree[:8]}-{key[:8]}" / name
        folder.parent.mkdir(exist_ok=True)
        with locked(folder.with_name(f".{name}.lock")):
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
        refuse_hidden_edits(self.plan, plan)
        if cheat := self.candidate.ask("check", args.timeout or 2 * GRACE):
            raise BrokenError(f"check.py fails: {cheat}")
        equal = "time" if self.plan["minutes"] and args.equal == "tokens" else args.equal
        shared, own = same_terms(self.plan, plan, equal)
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
            refuse_unequal(run, baseline, equal)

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
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("--against starts its own processes: run it with python, not with a launcher")
    commit = git("rev-parse", "--verify", "--end-of-options", f"{args.against}^{{commit}}")
    top = Path(git("rev-parse", "--show-toplevel")).resolve()
    tracked = listed(top, "diff", "--name-only", "--no-renames", commit)
    edited = [str(top / name) for name in tracked + listed(top, "ls-files", "--others", "--exclude-standard")]
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="flatlm-"))).resolve()

        def start(name: str, tree: Path, **side: Any) -> Worker:
            side |= {"tree": str(tree), "checkout": str(top), "file": args.config, "trust_code": args.trust_code}
            worker = Worker(tree / ROOT.relative_to(top), scratch / name, **side)
            return cleanup.enter_context(contextlib.closing(worker))

        check_out(commit, top, scratch / "tree")
        baseline = start("baseline", scratch / "tree", overrides=args.set, edited=edited)
        candidate = start("candidate", top, overrides=args.set + args.candidate, edited=[])
        name = args.name or ", ".join(tracked + args.candidate) or "no tracked file changed"
        trial = Trial(args, baseline, candidate, commit, redact(name))
        try:
            verdict = trial.run()
        except BrokenError as error:
            verdict = Verdict("broken", redact(str(error)), seeds=len(trial.differences))
        write_text(trial.folder / "candidate.log", candidate.output())
    figures = f". {trial.facts['metric']} {verdict.figures}; seeds: {verdict.seeds}" if verdict.figures else ""
    say(f"{verdict}{figures}")
    result = verdict._asdict() | trial.facts | {"differences": trial.differences}
    ledger.record_trials(trial.out_dir, [result])
    return result
