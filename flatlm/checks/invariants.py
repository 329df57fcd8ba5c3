"""Does the model still do what a language model must? The checks of check.py, `--overfit_tiny` and ablate.py."""

import dataclasses
import tempfile
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

from config import Config
from flatlm.checks.of_model import cached, causal, first_loss, isolated, repeatable, shifts, transfers, twins
from flatlm.checks.of_training import exports, gradients, micro_batches, overfits, reloads, resumes
from flatlm.checks.subject import UNTAUGHT, CheckError, NotApplicableError, Subject, Train, changed, shrink
from flatlm.common.console import say, silence
from flatlm.common.errors import UserError

# name: (what must hold, the check, the likely cause if it does not)
CHECKS: dict[str, tuple[str, Callable[[Subject], str], str]] = {
    "shift": ("targets are the next tokens", shifts, "the shift in data.py is missing, or is repeated in the loss"),
    "repeat": ("evaluation repeats", repeatable, "dropout or noise that ignores self.training, or state that moves"),
    "causal": ("no position sees the future", causal, "attention lost its causal mask, or a layer mixes across time"),
    "leaks": (
        "rows, padding and documents do not leak",
        isolated,
        "a layer that mixes tokens does not start afresh where `where.positions` is 0, or it mixes across the batch",
    ),
    "first-loss": ("the first loss is near ln(vocabulary)", first_loss, "initial weights too large, or no final norm"),
    "gradients": (
        "every parameter has a gradient",
        gradients,
        "it is unused or detached. If it is unused on purpose, call requires_grad_(False) on it",
    ),
    "cache": (
        "generation with the KV cache matches",
        cached,
        "positions restart, or a layer needs earlier tokens that it lacks",
    ),
    "twins": ("our kernels match torch's operators", twins, "an edit to flatlm/layers/kernels or to head.py"),
    "micro-batch": ("the micro-batch size does not matter", micro_batches, "a mean where the loop expects a sum"),
    "resume": (
        "resume is exact",
        resumes,
        "something is missing from `state` in train.py, a layer keeps state outside a buffer, or a draw is unseeded",
    ),
    "reload": ("a saved model reloads", reloads, "state that is neither a parameter nor a persistent buffer"),
    "export": (
        "export matches Transformers",
        exports,
        "a fault in flatlm/hf, or state that the export does not hold",
    ),
    "overfit": (
        "one batch overfits",
        overfits,
        "the optimizer does not move the weights, or the loss has the wrong sign or the wrong targets",
    ),
    "coordinates": (
        "learning rates transfer (muP's coordinate check)",
        transfers,
        "a multiplier, rate or initial scale that depends on the size. docs/scaling.md has the rules",
    ),
}


COMPARE_CALLS = {"shift", "causal", "leaks", "cache", "twins", "reload", "export"}  # so they fail if "repeat" does


def repeats(subject: Subject) -> bool:
    try:
        return bool(repeatable(subject))
    except CheckError:
        return False


def outcome(name: str, subject: Subject) -> tuple[str, str]:
    """`ok`, `skip` or `FAIL`, and the rest of the check's line."""
    claim, check, cause = CHECKS[name]
    claim = f"{claim} [{name}]"
    with silence():
        try:
            return "ok", f"{claim}: {check(subject)}"
        except NotApplicableError as reason:
            return "skip", f"{claim}: {reason}"
        except CheckError as error:
            if name in COMPARE_CALLS and not repeats(dataclasses.replace(subject, config=shrink(subject.config))):
                cause = f"the model does not repeat itself, because of {CHECKS['repeat'][2]}"
            return "FAIL", f"{claim}: {error}. Likely cause: {cause}"


def run_check(name: str, subject: Subject) -> bool:
    """Print its line, and return whether it did not fail."""
    try:
        status, text = outcome(name, subject)
    except UserError:
        raise
    except Exception as error:  # an edit that crashes one check should not hide the others
        raised = f"{type(error).__name__}: {error}"
        say(f"ERROR {CHECKS[name][0]} [{name}]: {raised}")
        if raised not in subject.tracebacks:
            subject.tracebacks.add(raised)
            say(traceback.format_exc())
        return False
    say(f"{status:5} {text}")
    return status != "FAIL"


def first_cheat(config: Config, train: Train, names: Iterable[str] = ("causal", "leaks", "shift")) -> str | None:
    """The line of the first check to fail, of those whose failure would lower the loss. Nothing is trained."""
    small = shrink(config)
    with tempfile.TemporaryDirectory(prefix="flatlm-") as folder:
        subject = Subject(changed(small, UNTAUGHT) if small.loss.teacher else small, train, Path(folder))
        outcomes = (outcome(name, subject) for name in names)
        return next((text for status, text in outcomes if status == "FAIL"), None)


def overfit_gate(config: Config, train: Train) -> bool:
    """On the config's own model and data, but for the checks that do not depend on size."""
    with tempfile.TemporaryDirectory(prefix="flatlm-") as folder:
        whole, small = (Subject(c, train, Path(folder)) for c in (config, shrink(config)))
        subjects = {"shift": whole, "causal": small, "micro-batch": small, "overfit": whole}
        return all([run_check(name, subject) for name, subject in subjects.items()])
