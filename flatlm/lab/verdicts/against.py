"""Implements `ablate.py --against REV`, which tests the working tree (the candidate) against a commit (the baseline).

This process imports nothing that an experiment edits, so a candidate that crashes or hangs loses only its own trial.
The baseline and the candidate each run audit.py in a separate process, with their own code.
"""

import argparse
import contextlib
import functools
import json
import math
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from flatlm.common import provenance
from flatlm.common.console import say
from flatlm.common.errors import UserError, redact
from flatlm.common.files import ROOT, locked, remove, write_text
from flatlm.lab.reports import new_folder
from flatlm.lab.verdicts import ledger
from flatlm.lab.verdicts.rules import ROW_KEYS, Cost, Verdict, corrected_budget, equal_budget, judge, unequal_cost
from flatlm.lab.workers import Worker, WorkerError

DEFAULT_MAX_SEEDS = 6
GRACE, SLOWEST = 60, 5  # The candidate counts as hung after GRACE seconds plus SLOWEST times the baseline's time.
AUDIT = str(Path(__file__).with_name("audit.py"))


class BrokenError(Exception):
    """A side's score cannot be believed. The message is the verdict's reason."""


def git(*arguments: str, env: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=ROOT, env=os.environ | (env or {}), capture_output=True)
    except FileNotFoundError:
        raise UserError(
            "--against needs git, which is not installed. Install git, or compare settings with --vary"
        ) from None
    if done.returncode:
        advice = (
            f"Name a commit of the repository in {ROOT}. If there is none, run `flatlm new DIR`, and then `git init` "
            "and commit in DIR"
        )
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


def same_terms(baseline: dict[str, Any], candidate: dict[str, Any], equal: str) -> tuple[dict[str, Any], ...]:
    """What to change in each side's config, so that they get one budget and are scored on one text."""
    ours, theirs = (plan["settings"] | plan.get("derived", {}) for plan in (baseline, candidate))
    both: dict[str, Any] = {}
    if ours["eval.max_batches"] == theirs["eval.max_batches"] and any(ours[k] != theirs[k] for k in ROW_KEYS):
        both["eval.max_batches"] = None  # The same number of batches would cover different text on the two sides.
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
    """Raise BrokenError if a run failed, sees future tokens, or reports a loss that the audit cannot reproduce."""
    if "problem" in run:
        raise BrokenError(run["problem"])
    if run["reported"] is None or not math.isfinite(run["reported"] + run["val_loss"]):
        raise BrokenError("its validation loss is NaN or infinite")
    if run["lookahead"] > 1e-3:
        raise BrokenError(f"it reads future tokens: they move the trained model's logits by {run['lookahead']:.1e}")
    if not math.isclose(run["reported"], run["val_loss"], rel_tol=1e-3 if run["precision"] == "fp32" else 1e-2):
        witness = "its logits give" if run["causal"] else "the commit's objective gives"
        raise BrokenError(
            f"it reports a loss of {run['reported']:.4f}, but {witness} {run['val_loss']:.4f} on the same "
            "validation tokens: the loss is rescaled, leaves tokens out, or sees its targets"
        )


def refuse_unequal(run: dict[str, Any], baseline: dict[str, Any], equal: str) -> None:
    """Raise BrokenError if a run's validation text differs from the baseline's or has leaked, or its cost differs."""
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


def ask_baseline(baseline: Worker, method: str, **arguments: Any) -> Any:
    try:
        answer = baseline.call("ask", None, method, **arguments)
        if method == "run":
            refuse_dishonest(answer)
    except (BrokenError, WorkerError) as error:
        advice = "\nIf a setting exists only in the working tree, put it after --candidate, not after --set"
        raise UserError(f"the baseline fails, so there is no verdict: {error}" + advice * (method != "run")) from None
    return answer


def baseline_run(baseline: Worker, cache: Path, changes: dict[str, Any], **how: Any) -> dict[str, Any]:
    """Return one seed's audit, from the cache if it is there. If another trial is training it, wait for that."""
    name = f"seed{changes['seed']}-{how['longest']}{'-scanned' * how['scans']}"
    cache.mkdir(exist_ok=True)
    with locked(cache / f".{name}.lock"):
        if not (record := cache / name / "audit.json").exists():
            say(f"training the baseline, seed {changes['seed']}")
            remove(cache / name)  # what an interrupted trial left
            write_text(record, json.dumps(ask_baseline(baseline, "run", changes=changes, run=cache / name, **how)))
    return json.loads(record.read_bytes())


def run_trial(args: argparse.Namespace, baseline: Worker, candidate: Worker, plan: dict, metadata: dict) -> Verdict:
    """Add seeds until the verdict is clear. `plan` is the baseline's, and `metadata` collects the ledger's entry."""
    most = args.max_seeds or max(DEFAULT_MAX_SEEDS, args.seeds)
    edited = candidate.call("ask", args.timeout or 10 * GRACE, "describe", changes={})  # it may have to tokenize
    refuse_hidden_edits(plan, edited)
    if edited["causal"] != plan["causal"]:
        raise BrokenError("not comparable: only one side's model says `causal = False`, so they have other losses")
    if cheat := candidate.call("ask", args.timeout or 2 * GRACE, "check"):
        raise BrokenError(f"check.py fails: {cheat}")
    equal = "time" if plan["minutes"] and args.equal == "tokens" else args.equal
    shared, own = same_terms(plan, edited, equal)
    key = ask_baseline(baseline, "describe", changes=shared)["key"] if shared else plan["key"]
    folder, tree = Path(metadata["folder"]), git("rev-parse", metadata["against"] + "^{tree}")
    longest = min(side["settings"]["data.seq_len"] or 128 for side in (plan, edited)) // 2
    scores: list[float] = []
    for seed in range(plan["settings"]["seed"], plan["settings"]["seed"] + most):
        how = {"longest": longest, "scans": not scores}
        base = baseline_run(
            baseline, folder.with_name(f"baseline-{tree[:8]}-{key[:8]}"), shared | {"seed": seed}, **how
        )
        seconds = args.timeout or GRACE + SLOWEST * base["seconds"]
        train = functools.partial(candidate.call, "ask", seconds, "run", scored_by=plan["scored_by"], **how)
        refuse_dishonest(run := train(changes=own | {"seed": seed}, run=folder / f"seed{seed}"))
        if equal == "flops" and not scores and (budget := corrected_budget(Cost(*run["cost"]), Cost(*base["cost"]))):
            say("training the candidate again with other steps, to match the FLOPs that were counted")
            own = own | budget
            refuse_dishonest(run := train(changes=own | {"seed": seed}, run=folder / f"seed{seed}-corrected"))
        refuse_unequal(run, base, equal)

        metric = "val_loss" if run["tokenizer"] == base["tokenizer"] else "val_bits_per_byte"
        say(f"seed {seed}: {metric} {run[metric]:.4f}, and the baseline's {base[metric]:.4f}")
        scores.append(base[metric])
        metadata["differences"].append(run[metric] - base[metric])
        metadata |= {"metric": metric, "baseline": sum(scores) / len(scores)}
        if (verdict := judge(metadata["differences"], range(min(args.seeds, most), most + 1))).is_settled:
            break
    return verdict


def compare(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the verdict as --json holds it."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("--against starts its own processes. Run it with python, not with a multi-process launcher")
    commit = git("rev-parse", "--verify", "--end-of-options", f"{args.against}^{{commit}}")
    top = Path(git("rev-parse", "--show-toplevel")).resolve()
    tracked = listed(top, "diff", "--name-only", "--no-renames", commit)
    edited = [str(top / name) for name in tracked + listed(top, "ls-files", "--others", "--exclude-standard")]
    with contextlib.ExitStack() as cleanup:
        copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="flatlm-"))).resolve() / "tree"
        check_out(commit, top, copy)
        baseline, candidate = (
            cleanup.enter_context(Worker(AUDIT, [str(tree / ROOT.relative_to(top))], scratch=str(copy.parent)))
            for tree in (copy, top)
        )
        both = {"checkout": top, "file": args.config, "trust_code": args.trust_code}
        ask_baseline(baseline, "open", tree=copy, edited=edited, overrides=args.set, **both)
        plan = ask_baseline(baseline, "describe", changes={})
        if not any(part["use"] == "validation" for part in plan["data"]):
            raise UserError("there is no validation data to compare on. Set data.val_fraction")
        if args.equal == "time" and not plan["minutes"]:
            raise UserError("--against needs a budget in time for --equal time. Add --seconds 300")
        out_dir = Path(plan["settings"]["log.out_dir"]).expanduser().resolve()
        folder = new_folder(out_dir / "against" / "trial")
        write_text(folder / "code.diff", provenance.diff_from(commit))
        name = redact(args.name or ", ".join(tracked + args.candidate) or "no tracked file changed")
        metadata = {"name": name, "against": commit, "config": plan["name"], "folder": str(folder), "differences": []}
        try:
            candidate.call("ask", 2 * GRACE, "open", tree=top, edited=[], overrides=args.set + args.candidate, **both)
            verdict = run_trial(args, baseline, candidate, plan, metadata)
        except (BrokenError, WorkerError) as error:
            verdict = Verdict("broken", f"{redact(str(error)):.400}", seeds=len(metadata["differences"]))
        write_text(folder / "candidate.log", redact(candidate.output()))
    say(f"{verdict}" + (f". {metadata['metric']} {verdict.figures}; seeds: {verdict.seeds}" if verdict.figures else ""))
    ledger.record_trial(out_dir, verdict._asdict() | metadata)
    return verdict._asdict() | metadata
