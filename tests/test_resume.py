import errno
import fcntl
import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    SHORT,
    SMALL,
    assert_same_run,
    column,
    jsonl,
    last_tensors,
    python,
    sentences,
    small,
    wait_for,
    warm_python,
)

from config_io import load_config
from flatlm.common import files, provenance
from flatlm.common.errors import UserError
from flatlm.models import checkpoint
from train import train

NOISY = ["model.dropout=0.1", "optim.ema_decay=0.9", "eval.interval=4", "checkpoint.interval=2", "train.max_steps=12"]


def one_quick(quick, *others):
    return [quick, *(pytest.param(other, marks=pytest.mark.slow) for other in others)]


@pytest.mark.parametrize("optimizer", one_quick("muon", "adamw", "nadamw", "nora_nadamw"))
def test_any_number_of_interruptions_changes_nothing(optimizer):
    sources = [{"path": jsonl(f"{i}.jsonl", sentences(12, i)), "weight": i} for i in (1, 2)]
    settings, changes = [*NOISY, f"optim.name={optimizer}", "log.interval=3"], {"data.sources": sources}
    train(small(*settings, changes=changes), "straight")
    for stop in (1, 2, 4, 7, 99, 99):
        train(small(*settings, f"train.stop_after_step={stop}", changes=changes), "broken", resume=True)
    assert_same_run("runs/straight", "runs/broken")
    assert column("runs/broken", "epochs/2")[-1] > 1
    assert Path("runs/broken/samples.txt").read_bytes() == Path("runs/straight/samples.txt").read_bytes()


def test_the_early_stopping_count_and_the_best_are_remembered():
    settings = ["train.max_steps=50", "eval.interval=1", "eval.patience=3", "optim.lr=0"]
    summaries = [train(small(*settings, f"train.stop_after_step={stop}"), "a", resume=True) for stop in (3, 99)]
    assert (summaries[1]["status"], summaries[1]["steps"], summaries[1]["best_step"]) == ("stopped early", 4, 1)


def test_the_newest_the_best_and_milestones_are_kept():
    train(small("train.max_steps=12", "checkpoint.interval=1", "checkpoint.milestones=2"), "a")
    assert list(checkpoint.numbered(Path("runs/a"))) == [2, 8, 9, 10, 11, 12]
    assert Path("runs/a/checkpoint-best").is_dir()


@pytest.mark.parametrize(
    "file", one_quick("optimizer.safetensors", "model.safetensors", "state.json", "tokenizer.json")
)
def test_a_damaged_checkpoint_is_set_aside_in_a_run_that_was_moved(file, capsys):
    train(small(*NOISY), "straight")
    train(small(*NOISY, "train.stop_after_step=7"), "a")
    path = Path(shutil.move("runs/a", "runs/moved"), "checkpoint-0000007", file)
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    train(small(*NOISY), "moved", resume=True)
    assert "at step 6" in capsys.readouterr().out and list(Path("runs/moved").glob("damaged-*"))
    assert_same_run("runs/straight", "runs/moved")


def test_a_run_whose_checkpoints_are_all_damaged_is_not_restarted():
    train(small("train.stop_after_step=2"), "a")
    Path("runs/a/checkpoint-0000002/model.safetensors").unlink()
    with pytest.raises(UserError, match="every checkpoint"):
        train(small(), "a", resume=True)
    assert column("runs/a", "step") == [1, 2]


def test_changes_are_refused_by_name_or_said(capsys, monkeypatch):
    data = f"data.path={jsonl('a.jsonl', sentences(50))}"
    train(small(data), "a")
    with pytest.raises(UserError, match=r"(?s)model.d_model: was 32, now 64.*optim.lr"):
        train(small(data, "model.d_model=64", "optim.lr=1"), "a", resume=True)
    jsonl("a.jsonl", sentences(51))
    with pytest.raises(UserError, match="data.path"):
        train(small(data), "a", resume=True)
    monkeypatch.setattr(provenance, "CODE", "edited")
    moved = f"data.path={jsonl('moved.jsonl', sentences(50))}"
    assert train(small(moved, "train.max_steps=8", "train.micro_batch_size=1"), "a", resume=True)["steps"] == 8
    said = "".join(capsys.readouterr())
    assert "length has changed (steps " in said and "code has changed" in said and "micro_batch_size 4 -> 1" in said


def test_a_newer_format_is_refused_and_not_called_damaged():
    train(small("train.stop_after_step=2"), "a")
    state = Path("runs/a/checkpoint-0000002/state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="format 99"):
        train(small(), "a", resume=True)


def test_a_branch_has_the_full_state_and_init_from_only_the_weights():
    train(small(*NOISY), "a")
    train(small(*NOISY), "same", branch="runs/a/checkpoint-0000006")
    assert column("runs/same", "loss") == column("runs/a", "loss")[6:]
    sources = {"data.sources": ["builtin:python", jsonl("new.jsonl", sentences(50))]}
    train(small(*NOISY, "schedule.name=constant", changes=sources), "other", branch="runs/a/checkpoint-0000006")
    assert column("runs/other", "tokens/python")[0] == 6 * 128 + column("runs/other", "tokens/new")[0]
    with pytest.raises(UserError, match="model.n_layers"):
        train(small(*NOISY, "model.n_layers=1"), branch="runs/a/checkpoint-0000006")
    train(small("model.init_from=runs/a/checkpoint-0000012", "optim.lr=0"), "weights")
    assert column("runs/weights", "step")[0] == 1
    torch.testing.assert_close(last_tensors("runs/weights"), last_tensors("runs/a"), rtol=0, atol=0)


@pytest.mark.slow
def test_signals_kills_and_a_full_disk_lose_nothing():
    settings = [
        "--resume",
        "--set",
        *SMALL,
        *SHORT,
        *NOISY,
        "train.max_steps=80",
        "checkpoint.interval=3",
        "eval.interval=20",
    ]
    python("train.py", "--run-name", "straight", *settings)
    for number in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1):
        process = subprocess.Popen([warm_python(), ROOT / "train.py", *settings], stdout=subprocess.PIPE)
        goal = len(column("runs/tiny", "step")) + 4
        wait_for(lambda goal=goal: len(column("runs/tiny", "step")) > goal, process)
        if number == signal.SIGKILL:  # in the middle of a save
            wait_for(lambda: any(Path("runs/tiny").glob(".checkpoint-*")), process)
        process.send_signal(number)
        output = process.communicate()[0]
        assert number == signal.SIGKILL or (process.returncode == 0 and b"--resume to continue" in output)

    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "Earlier checkpoints are intact" in python("train.py", *settings, status=1, preexec_fn=small_files_only)
    assert "resuming from" in python("train.py", *settings)
    assert_same_run("runs/straight", "runs/tiny")


def test_a_time_cap_does_not_use_up_patience():
    settings = ["train.max_steps=50", "eval.interval=4", "eval.patience=1", "optim.lr=0"]
    for _ in range(3):
        train(small(*settings, "train.max_minutes=1e-9"), "a", resume=True)
    assert train(small(*settings), "a", resume=True)["steps"] == 8


def test_a_milestone_lost_to_a_kill_is_written_on_resume():
    settings = ["eval.interval=2", "checkpoint.milestones=2", "checkpoint.keep=1"]
    train(small(*settings, "train.stop_after_step=2"), "a")
    shutil.rmtree("runs/a/checkpoint-0000002")
    train(small(*settings), "a", resume=True)
    assert Path("runs/a/checkpoint-0000002/state.json").exists()


def test_a_branch_can_jump_past_bad_batches():
    train(small("optim.lr=0", "checkpoint.interval=2", "data.start_sample=4"), "a")
    start = "runs/a/checkpoint-0000002"
    train(load_config(None, ["data.start_sample=8"], branch=start), "further", branch=start)
    assert column("runs/further", "loss")[:2] == column("runs/a", "loss")[4:]
    train(load_config(branch=start), "same", branch=start)
    assert column("runs/same", "loss") == column("runs/a", "loss")[2:]


@pytest.mark.slow
def test_a_checkpoints_config_resumes_its_own_run_with_a_moving_bar():
    train(small("train.stop_after_step=2"), "a")
    shutil.move("runs/a", "elsewhere")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    command = [warm_python(), ROOT / "train.py", "--config", "elsewhere/checkpoint-0000002/config.yaml", "--resume"]
    subprocess.run(command, stderr=theirs, check=True)
    assert b"6/6" in os.read(ours, 10_000) and column("elsewhere", "step") == [1, 2, 3, 4, 5, 6]


def test_a_run_resumes_from_its_own_config_after_its_recipe_is_retuned(capsys):
    recipe = Path("recipe.yaml")
    recipe.write_text("optim: {name: muon, lr: 0.01}")
    settings = [*SMALL, *SHORT, f"data.path={jsonl('rows.jsonl', sentences(300))}"]
    train(load_config(recipe, settings), "straight")
    train(load_config(recipe, [*settings, "train.stop_after_step=3"]), "begun")
    recipe.write_text("optim: {name: muon, lr: 0.02, momentum: 0.8}")
    with pytest.raises(UserError, match="(?s)optim.lr: was 0.01, now 0.02.*--config") as refusal:
        train(load_config(recipe, [*settings, "optim.lr=0.02"]), "begun", resume=True)
    advised = str(refusal.value).split("--config ")[1].partition(". ")[0]
    assert train(load_config(advised, ["train.stop_after_step=4"]), "begun", resume=True)["steps"] == 4
    capsys.readouterr()
    assert train(load_config(recipe, settings), "begun", resume=True)["status"] == "finished"
    assert "keeps its own optim.lr, optim.momentum," in capsys.readouterr().err
    assert column("runs/begun", "loss") == column("runs/straight", "loss")


def hold(path):
    """Another process that has the lock, on a file system with or without flock."""
    code = f"""
import errno, fcntl, pathlib, time
from flatlm.common import files
def no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
if {fcntl.flock is no_flock}:
    fcntl.flock = no_flock
files.LEASE_SECONDS = {files.LEASE_SECONDS}
with files.locked(pathlib.Path({path!r})):
    print(flush=True)
    time.sleep(100)
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    holder = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=environment)
    assert holder.stdout.readline()
    return holder


def no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize("has_flock", one_quick(True, False))
def test_a_second_writer_is_refused_and_a_killed_one_is_replaced(has_flock, monkeypatch):
    train(small("train.stop_after_step=2"), "a")
    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", no_flock)
        monkeypatch.setattr(files, "LEASE_SECONDS", 2.0)
    with hold("runs/a/.lock") as holder:
        try:
            with pytest.raises(UserError, match="another process is training"):
                train(small(), "a", resume=True)
        finally:
            holder.kill()
    assert Path("runs/a/.lock.lease").exists() != has_flock
    assert train(small(), "a", resume=True)["status"] == "finished"
