"""Implements `ablate.py --against REV`, which tests the working tree (the candidate) against a commit (the baseline).

This process imports nothing that an experiment edits, so a candidate that crashes or hangs loses only its own trial.
The baseline and the candidate each run audit.py in a separate process, with their own code.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flatlm.common import provenance
from flatlm.common.console import say
from flatlm.common.errors import UserError, redact
from flatlm.common.files import ROOT, locked, remove, write_text
from flatlm.lab import ledger, verdicts
from flatlm.lab.reports import new_folder
from flatlm.lab.verdicts import ROW_KEYS, Summary, Verdict, choose_metric, corrected_budget, equal_budget, score
from flatlm.lab.workers import Worker, WorkerError

GRACE, SLOWEST = 60, 5  # The candidate counts as hung after GRACE seconds plus SLOWEST times the baseline's time.
AUDIT = str(Path(__file__).with_name("audit.py"))


class BrokenError(Exception):
    """A side's score cannot be believed. The message is the verdict's reason."""


def git(*arguments: str, env: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=ROOT, env=os.environ | (env or {}), capture_output=True)
    except FileNotFoundError:
        raise UserError("--against needs git. Install it, or compare settings with --vary") from None
    if done.returncode:
        advice = f"Name a commit of {ROOT}. If there is none, run `flatlm new DIR`, and `git init` and commit in DIR"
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
        link = copy / name  # What git ignores, such as large data, belongs to both sides.
        if link.parent.is_dir() and link.name != "__pycache__" and not link.exists():
            link.symlink_to(top / name)


def ask(side: Worker, timeout: float | None, method: str, **arguments: Any) -> Any:
    """Call a method of audit.Side in that side's process. Raise BrokenError if it fails or finds a problem."""
    try:
        answer = side.call("ask", timeout, method, **arguments)
    except WorkerError as error:
        answer = {"problem": str(error)}
    if answer and "problem" in answer:
        raise BrokenError(answer["problem"])
    return answer


def ask_baseline(baseline: Worker, method: str, **arguments: Any) -> Any:
    try:
        return ask(baseline, None, method, **arguments)
    except BrokenError as error:
        advice = "\nIf a setting exists only in the working tree, put it after --candidate, not after --set"
        raise UserError(f"the baseline fails, so there is no verdict: {error}" + advice * (method != "run")) from None


def baseline_run(baseline: Worker, cache: Path, changes: dict[str, Any], **how: Any) -> Summary:
    """Return one seed's audit, from the cache if it is there. If another trial is training it, wait for that."""
    name = f"seed{changes['seed']}-{how['longest']}{'-scanned' * how['scans']}"
    cache.mkdir(exist_ok=True)
    with locked(cache / f".{name}.lock"):
        if not (record := cache / name / "audit.json").exists():
            say(f"training the baseline, seed {changes['seed']}")
            remove(cache / name)  # what an interrupted trial left
            write_text(record, json.dumps(ask_baseline(baseline, "run", changes=changes, run=cache / name, **how)))
    return json.loads(record.read_bytes())


def refuse_unfair_plan(plan: Summary, baseline: Summary) -> None:
    """Raise BrokenError if the sides have different losses, or if --set, which applies to both, undoes the edit."""
    for key, edited in plan["before_set"].items():
        is_edited = baseline["before_set"].get(key, edited) != edited and not key.startswith(("log.", "checkpoint."))
        if is_edited and baseline["settings"][key] == plan["settings"][key]:
            flag = shlex.quote(f"--candidate={key}={edited if isinstance(edited, str) else json.dumps(edited)}")
            raise BrokenError(f"{key} was edited, but --set overrides it on both sides. Leave it out, or add {flag}")
    if plan["causal"] != baseline["causal"]:
        raise BrokenError("not comparable: only one side's model says `causal = False`, so they have other losses")


def refuse_unfair_run(run: Summary, baseline: Summary) -> None:
    """Raise BrokenError if a run's validation text differs from the baseline's, or has leaked into its training."""
    counts, expected = run["byte_counts"], baseline["byte_counts"]
    slack = 0 if run["tokenizer"] == baseline["tokenizer"] else 100  # A text's first token is not scored.
    if sum(abs(a - b) for a, b in zip(counts, expected, strict=True)) > slack:
        what = "fewer" if sum(counts) < sum(expected) else "other"
        raise BrokenError(f"it is scored on {what} validation tokens: {sum(counts):,} bytes, not {sum(expected):,}")
    natural = baseline["seen"]  # Licences, boilerplate and quotations recur in honest data too.
    if run["seen"] > natural + natural * (1 - natural) + 0.02:
        raise BrokenError(f"it trains on validation text: {run['seen']:.0%} of its n-grams, against {natural:.0%}")


def paired_runs(
    baseline: Worker, candidate: Worker, plan: Summary, folder: Path, tree: str, equal: str, timeout: float | None
) -> Iterator[tuple[int, Summary, Summary]]:
    """Yield seed after seed, with the candidate's run and the baseline's. `plan` and git's `tree` are the latter's."""
    edited = ask(candidate, timeout or 10 * GRACE, "describe", changes={})  # It may have to tokenize the data.
    refuse_unfair_plan(edited, plan)
    ask(candidate, timeout or 2 * GRACE, "check")
    ours, theirs = (side["settings"] | side.get("derived", {}) for side in (edited, plan))
    shared: dict[str, Any] = {}
    if ours["eval.max_batches"] == theirs["eval.max_batches"] and any(ours[k] != theirs[k] for k in ROW_KEYS):
        shared["eval.max_batches"] = None
        plan = ask_baseline(baseline, "describe", changes=shared)
    budget = equal_budget(edited, plan, equal)
    if any(ours[key] != value for key, value in budget.items()):
        say(f"the candidate's budget is set to cost the baseline's {equal}. --equal nothing leaves it its own")
    cache = folder.with_name(f"baseline-{tree[:8]}-{plan['key'][:8]}")
    for seed in itertools.count(theirs["seed"]):
        is_first, changes = seed == theirs["seed"], shared | {"seed": seed}
        how = {"longest": min(side["data.seq_len"] or 128 for side in (ours, theirs)) // 2, "scans": is_first}
        base = baseline_run(baseline, cache, changes, **how)
        seconds = timeout or GRACE + SLOWEST * base["seconds"]
        train = functools.partial(ask, candidate, seconds, "run", scored_by=plan["scored_by"], **how)
        run = train(changes=changes | budget, run=folder / f"seed{seed}")
        if equal == "flops" and is_first and (corrected := corrected_budget(edited, run, base)):
            say("training the candidate again with another budget, to match the FLOPs that were counted")
            budget = corrected
            run = train(changes=changes | budget, run=folder / f"seed{seed}-corrected")
        refuse_unfair_run(run, base)
        yield seed, run, base


def compare(args: argparse.Namespace) -> dict[str, Any]:
    """Add seeds until the verdict is clear, and return it as --json holds it."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("--against starts its own processes. Run it with python, not with a multi-process launcher")
    commit = git("rev-parse", "--verify", "--end-of-options", f"{args.against}^{{commit}}")
    top, tree = Path(git("rev-parse", "--show-toplevel")).resolve(), git("rev-parse", f"{commit}^{{tree}}")
    tracked = listed(top, "diff", "--name-only", "--no-renames", commit)
    edited = [str(top / name) for name in tracked + listed(top, "ls-files", "--others", "--exclude-standard")]
    with contextlib.ExitStack() as cleanup:
        copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="flatlm-"))).resolve() / "tree"
        check_out(commit, top, copy)
        baseline, candidate = (
            cleanup.enter_context(Worker(AUDIT, [str(files / ROOT.relative_to(top))], scratch=str(copy.parent)))
            for files in (copy, top)
        )
        both = {"checkout": top, "file": args.config, "trust_code": args.trust_code}
        ask_baseline(baseline, "open", tree=copy, edited=edited, overrides=args.set, **both)
        plan = ask_baseline(baseline, "describe", changes={})
        if not any(part["use"] == "validation" for part in plan["data"]):
            raise UserError("there is no validation data to compare on. Set data.val_fraction")
        if args.equal == "time" and not plan["minutes"]:
            raise UserError("--against needs a budget in time for --equal time. Add --seconds 300")
        equal = "time" if plan["minutes"] and args.equal == "tokens" else args.equal
        out_dir = Path(plan["settings"]["log.out_dir"]).expanduser().resolve()
        folder = new_folder(out_dir / "against" / "trial")
        write_text(folder / "code.diff", provenance.diff_from(commit))
        name = redact(args.name or ", ".join(tracked + args.candidate) or "no tracked file changed")
        metadata = {"name": name, "against": commit, "config": plan["name"], "folder": str(folder), "differences": []}
        runs, bases = {}, {}
        try:
            ask(candidate, 2 * GRACE, "open", tree=top, edited=[], overrides=args.set + args.candidate, **both)
            for seed, run, base in paired_runs(baseline, candidate, plan, folder, tree, equal, args.timeout):
                runs[seed], bases[seed] = run, base
                metadata["metric"] = metric = choose_metric([run, base])
                metadata["differences"].append(score(run, metric) - score(base, metric))
                say(f"seed {seed}: {metric} {score(run, metric):.4f}, and the baseline's {score(base, metric):.4f}")
                verdict = verdicts.compare(runs, bases, metric, equal, args.looks)
                if verdict.is_settled or len(runs) == args.looks[-1]:
                    break
        except BrokenError as error:
            verdict = Verdict("broken", f"{redact(str(error)):.400}", seeds=len(runs))
        write_text(folder / "candidate.log", redact(candidate.output()))
    say(f"{verdict}" + (f". {metric} {verdict.figures}; seeds: {verdict.seeds}" if verdict.figures else ""))
    ledger.record_trial(out_dir, verdict._asdict() | metadata)
    return verdict._asdict() | metadata
