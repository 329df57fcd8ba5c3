"""What was released keeps working: the runs that it stored, and the names that programs import."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, column
from released.record import STOP, signature

from config_io import load_config
from export import export
from train import train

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
    kept = all(p in now or f"{p}=" in now or p.removeprefix("keyword ") in now for p in before)
    added = [p for p in now if p and p not in before and not p.startswith("*")]
    return names[: len(by_position)] == by_position and kept and all(p.endswith("=") for p in added)


def test_the_comparison_of_signatures_can_fail():
    assert accepts("a, b=, c=", "a, b") and accepts("a, b=", "a, keyword b=")
    assert not any(accepts(now, "a, b=") for now in ("a, b", "b=, a", "a", "a, b=, c", "x, b="))


@pytest.mark.parametrize("module", NAMES)
def test_every_released_name_takes_its_released_arguments(module):
    for name, before in NAMES[module].items():
        value = importlib.import_module(module)
        for part in name.split("."):
            value = getattr(value, part)
        assert before is None or accepts(signature(value), before), f"{name}({signature(value)}) was ({before})"
