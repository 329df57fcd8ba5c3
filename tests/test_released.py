"""What was released keeps working: the runs that it stored, and the losses of its recipes."""

import json
import shutil
import zlib
from pathlib import Path

import pytest
from helpers import IS_WHOLE, ROOT, column, export
from released.recipes import first_losses
from released.record import STOP

from config_io import load_config
from flatlm.common.errors import UserError
from pretrained import open_model
from train import train

RELEASED = ROOT / "tests" / "released"
FOLLOWED = {
    f"{file.parent.name}/{name}": metrics
    for file in sorted(RELEASED.glob("format-*/followed.json"))
    for name, metrics in json.loads(file.read_bytes()).items()
}
RECIPES = json.loads((RELEASED / "recipes.json").read_bytes())
QUICK = ["tiny", "25m", "sft", "dpo"]
SLOW = ["format-1/dpo", "format-1/online-grpo", "format-2/online-grpo"]  # they tokenize builtin:arithmetic


def unpack(version):
    shutil.copytree(RELEASED / version, Path.cwd(), dirs_exist_ok=True)


@pytest.mark.parametrize("run", [pytest.param(run, marks=[pytest.mark.slow] * (run in SLOW)) for run in FOLLOWED])
@pytest.mark.slow
def test_a_stored_run_exports_and_resumes_to_the_losses_that_followed(run):
    version, name = run.split("/")
    unpack(version)
    if IS_WHOLE:
        assert export(name, Path("out")) < 1e-4
    assert train(load_config(None, ["log.out_dir=."]), name, resume=True)["status"] == "finished"
    assert column(name, "step") == list(range(1, 2 * STOP + 1))
    for metric, values in FOLLOWED[run].items():
        assert column(name, metric)[-len(values) :] == pytest.approx(values, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("recipe", [pytest.param(r, marks=[pytest.mark.slow] * (r not in QUICK)) for r in RECIPES])
def test_a_shipped_recipe_starts_with_the_losses_that_were_released_and_can_be_exported(recipe):
    for metric, values in first_losses(recipe).items():
        assert values == pytest.approx(RECIPES[recipe][metric], rel=1e-3, abs=1e-5), metric
    if IS_WHOLE:
        assert export(f"runs/{recipe}", Path("out")) < 1e-4


def test_a_stored_run_keeps_its_settings_over_several_launches_and_a_recipe(capsys):
    unpack("format-2")
    for stop in (7, 99):
        config = load_config("tiny.yaml", ["log.out_dir=.", f"train.stop_after_step={stop}"])
        train(config, "transformers-lora", resume=True)
    assert "keeps its own" in capsys.readouterr().err
    expected = FOLLOWED["format-2/transformers-lora"]["loss"]
    assert column("transformers-lora", "loss")[STOP:] == pytest.approx(expected, rel=1e-3)


def test_a_branch_of_a_stored_run_follows_it():
    unpack("format-2")
    train(load_config(branch="experts"), "branch", branch="experts")
    assert column("runs/branch", "loss") == pytest.approx(FOLLOWED["format-2/experts"]["loss"], rel=1e-3)


def test_a_format_1_run_refuses_other_data_of_the_same_name_and_a_branch_takes_it():
    unpack("format-1")
    chats = Path("data/chats.jsonl")
    chats.write_text(chats.read_text().replace("cat", "dog"))
    with pytest.raises(UserError, match="data.path have changed.*\n.*--from"):
        train(load_config("sft-lora/config.yaml"), "sft-lora", resume=True)
    assert train(load_config(branch="sft-lora"), "branch", branch="sft-lora")["steps"] == 2 * STOP


def test_format_1_did_not_read_the_type_of_a_rope_scaling():
    unpack("format-1")
    for file in Path("pretrain").rglob("config.yaml"):
        file.write_text(file.read_text().replace("rope_scaling: null", "rope_scaling: {type: yarn, factor: 4}"))
        if (state := file.with_name("state.json")).exists():
            files = json.loads(state.read_text())["files"] | {"config.yaml": zlib.crc32(file.read_bytes())}
            state.write_text(json.dumps(json.loads(state.read_text()) | {"files": files}))
    assert open_model("pretrain").config.rope_scaling["rope_type"] == "linear"
    train(load_config("pretrain/config.yaml"), "pretrain", resume=True)
    assert open_model("pretrain/checkpoint-0000010").config.rope_scaling["rope_type"] == "linear"
