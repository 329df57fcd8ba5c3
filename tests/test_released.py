"""What was released keeps working: the runs that it stored, and the names that programs import."""

import contextlib
import importlib
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import ROOT, column, last_tensors, python, small
from released.record import STOP, signature

from config_io import load_config
from export import export
from flatlm.layers import fast
from train import train, train_step

STORED = ROOT / "tests" / "released" / "format-1"
FOLLOWED = json.loads((STORED / "followed.json").read_bytes())
NAMES = json.loads((STORED / "names.json").read_bytes())


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_stored_run_opens_and_resumes_to_the_losses_that_followed(name):
    shutil.copytree(STORED, Path.cwd(), dirs_exist_ok=True)
    assert export(name, Path("out")) < 1e-4
    assert train(load_config(f"{name}/config.yaml"), name, resume=True)["status"] == "finished"
    assert column(name, "step") == list(range(1, 2 * STOP + 1))
    for metric, values in FOLLOWED[name].items():
        assert column(name, metric)[-len(values) :] == pytest.approx(values, rel=1e-3, abs=1e-5)


def accepts(now, before):
    """Whether every call that fitted the signature `before` fits the one `now`."""
    now, before = now.split(", "), before.split(", ") if before else []
    names = [p.rstrip("=") for p in now]
    by_position = [p.rstrip("=") for p in before if not p.startswith(("keyword ", "**"))]
    absorbed = [p for p in before if p.startswith("keyword ") and now[-1].startswith("**")]
    kept = all(p in now or f"{p}=" in now or p.removeprefix("keyword ") in now or p in absorbed for p in before)
    added = [p for p in now if p and p not in before and not p.startswith("*")]
    return names[: len(by_position)] == by_position and kept and all(p.endswith("=") for p in added)


def test_the_comparison_of_signatures_can_fail():
    assert accepts("a, b=, c=", "a, b") and accepts("a, b=", "a, keyword b=")
    assert not any(accepts(now, "a, b=") for now in ("a, b", "b=, a", "a", "a, b=, c", "x, b="))


@pytest.mark.parametrize("module", NAMES)
def test_every_released_name_takes_its_released_arguments(module):
    problems = []
    for name, before in NAMES[module].items():
        value = importlib.import_module(module)
        for part in name.split("."):
            value = getattr(value, part)
        if before is not None and not accepts(signature(value), before):
            problems.append(f"{name}({signature(value)}) was ({before})")
    assert not problems


@pytest.mark.slow
def test_each_released_module_can_be_a_programs_first_import():
    """From another folder, with only what the README's set-up put on the path. Forking spares importing torch anew."""
    program = f"""import importlib, os, sys, torch, accelerate
for name in {list(NAMES)}:
    if not os.fork():
        importlib.import_module(name)
        os._exit(0)
    assert os.wait()[1] == 0, name
print("imported")"""
    assert "imported" in python("-c", program)


def test_a_released_program_builds_a_run_in_two_phases_and_drives_it_by_hand():
    import guards
    import ops
    import snapshot
    import summary
    import validation
    from run import Run

    train(small(), "straight")
    with contextlib.ExitStack() as cleanup:
        run = Run(small(), "by-hand", False, None, cleanup)
        assert run.plan.steps == 6 and not run.folder.exists()
        run.start()
        with guards.stop_signals(run):
            for run.progress.step in range(1, 7):
                logged = train_step(run, next(run.loader), {})
                run.progress.record(logged["loss"], 1, 1.0, False)
        with run.engine.evaluating():
            validation.record_scores(run, validation.validate(run), scheduled=True)
            validation.sample(run)
        snapshot.save(run)
        result = summary.finish(run, "finished")
    assert result["final_loss"] == column("runs/straight", "loss")[-1] and run.last_sample
    assert result["best_val_loss"] == column("runs/straight", "val_loss")[-1]
    torch.testing.assert_close(last_tensors("runs/by-hand"), run.model.state_dict())
    with mock.patch.object(ops, "fast", False):
        assert not fast.enabled
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops, "fast", False)
        assert not fast.enabled
    assert fast.enabled
