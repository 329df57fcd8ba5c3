"""Real processes under the shipped launch files, against one process."""

import math
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    SHORT,
    SMALL,
    column,
    free_port,
    history,
    jsonl,
    last_tensors,
    python,
    sentences,
    small,
    warm_python,
)

from loss import NextToken
from pretrained import open_model
from train import train

pytestmark = pytest.mark.slow
ENGINES = {"ddp": "cpu_ddp", "fsdp2": "fsdp2", "zero1": "zero2", "zero2": "zero2", "zero3": "zero3_offload"}
HARD = [
    "data.path=rows.jsonl",
    "data.layout=documents",
    "data.val_fraction=0.1",
    "train.max_steps=20",
    "train.batch_size=7",
]
HARD += ["train.micro_batch_size=2", "optim.grad_clip=0.3", "optim.name=adamw", "optim.lr=3e-3", "optim.ema_decay=0.9"]
HARD += [
    "model.tie_embeddings=true",
    "model.activation_checkpointing=true",
    "eval.interval=10",
    "eval.max_batches=null",
]
HARD += ["checkpoint.interval=10", "log.grad_norms=true"]


@pytest.fixture(autouse=True)
def rows(in_own_folder):
    jsonl("rows.jsonl", sentences(130, longest=9))


def launcher(engine, *more):
    file = ROOT / "accelerate_configs" / f"{ENGINES.get(engine, engine)}.yaml"
    if engine == "zero1":
        (file, text) = Path("zero1.yaml"), file.read_text()
        file.write_text(text.replace("  zero_stage: 2", "  zero_stage: 1"))
    return [
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        file,
        "--num_processes",
        2,
        "--main_process_port",
        free_port(),
        *more,
    ]


def launch(engine, name, *settings, env=None, status=0, script=ROOT / "tests" / "worker.py"):
    shape = SMALL[-1:] if any("init_from" in setting for setting in settings) else SMALL
    arguments = ["--run-name", name, "--resume", "--set", *shape, *SHORT, "train.timeout_minutes=2", *settings]
    return python(*launcher(engine), script, *arguments, env=env, status=status)


def assert_close_runs(run, expected, tolerance=1e-4):
    for ours, theirs in zip(history(run), history(expected), strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance, nan_ok=True)


@pytest.mark.in_ci("ddp", "fsdp2", "zero2")
@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero2", "zero3"])
def test_every_engine_trains_as_one_process_does_and_shares_its_checkpoints(engine):
    train(small(*HARD), "alone")
    assert min(column("runs/alone", "grad_norm")) > 0.3
    output = launch(engine, "a", *HARD, env={"FAULTS": "signal@7", "REPORT": "1"})
    assert output.count("interrupted at step 7") == 1 and "processes 2, threads" in output
    assert engine.replace("zero", "zero-") in output.lower()
    train(small(*HARD, "train.stop_after_step=13"), "a", resume=True)
    launch(engine, "a", *HARD)
    assert_close_runs("runs/a", "runs/alone")
    for which in ("raw", "average"):
        torch.testing.assert_close(
            *(open_model(f"runs/{n}", which).load().state_dict() for n in ("a", "alone")), atol=1e-4, rtol=0
        )

    (weights, state, seed), (_, _, other_seed) = (map(int, Path(f"rank{r}.txt").read_text().split()) for r in (0, 1))
    whole = sum(tensor.numel() for tensor in last_tensors("runs/alone").values())
    assert weights / whole == pytest.approx(0.5 if engine in ("fsdp2", "zero3") else 1, abs=0.01)
    assert state / whole == pytest.approx(3 if engine == "ddp" else 1.5, abs=0.03)
    assert seed != other_seed  # so ranks draw different dropout masks


@pytest.mark.in_ci("zero3")
@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero2", "zero3"])
def test_one_ranks_nan_is_skipped_by_all_and_its_death_loses_nothing(engine, monkeypatch):
    settings = [
        "optim.name=adamw",
        "checkpoint.interval=2",
        "train.max_steps=99",
        "eval.interval=2",
    ]
    settings += ["eval.patience=3", "eval.min_delta=9"]
    assert "step 3 skipped" in launch(engine, "killed", *settings, env={"FAULTS": "nan@3,kill@6"}, status=1)
    assert "stopped early at step 8" in launch(engine, "killed", *settings)
    real, steps = NextToken.loss, iter(range(1, 99))
    monkeypatch.setattr(NextToken, "loss", lambda *a: (real(*a)[0] * (math.nan if next(steps) == 3 else 1), {}))
    train(small(*settings), "alone")
    assert_close_runs("runs/killed", "runs/alone")


def test_an_error_in_one_ranks_forward_pass_saves_the_last_whole_step():
    train(small(*HARD, "train.max_steps=6"), "alone")
    assert "Step 3 is saved" in launch("ddp", "a", *HARD, "train.max_steps=6", env={"FAULTS": "error@4"}, status=1)
    train(small(*HARD, "train.max_steps=6"), "a", resume=True)
    assert_close_runs("runs/a", "runs/alone")


@pytest.mark.in_ci("parallelism_config")
@pytest.mark.parametrize(
    "engine, added, said, status",
    [
        ("fsdp2", "  fsdp_auto_wrap_policy: SIZE_BASED_WRAP\n", "ignored: fsdp_auto_wrap_policy.", 0),
        ("fsdp2", "parallelism_config: {parallelism_config_tp_size: 2}\n", "set train.tensor_parallel", 1),
        ("zero3", "  gradient_clipping: 5\n", "set optim.grad_clip=5", 1),
    ],
)
def test_a_launch_files_key_is_refused_if_it_asks_for_another_result_and_else_named(engine, added, said, status):
    Path("mine.yaml").write_text((ROOT / "accelerate_configs" / f"{ENGINES[engine]}.yaml").read_text() + added)
    settings = ["--set", *SMALL, *SHORT, "optim.name=adamw"]
    command = [word if not isinstance(word, Path) else "mine.yaml" for word in launcher(engine)]
    output = python(*command, ROOT / "tests" / "worker.py", *settings, status=status)
    assert said in output and ("finished at step 6" in output) == (status == 0)


def test_torchrun_reads_a_stream_once_for_all():
    settings = ["data.sources=[{path: rows.jsonl, streaming: true}]", "data.block_rows=10"]
    train(small(*settings), "alone")
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node", 3, "--master_port", free_port()]
    python(*torchrun, ROOT / "train.py", "--run-name", "a", "--set", *SMALL, *SHORT, *settings)
    assert_close_runs("runs/a", "runs/alone")


@pytest.mark.in_ci("multi_node")
@pytest.mark.parametrize("engine", ["multi_node", "zero2"])
def test_two_launchers_on_loopback_are_two_machines(engine):
    train(small("optim.name=adamw"), "alone")
    command = [warm_python(), *map(str, launcher(engine, "--main_process_ip", "127.0.0.1", "--num_machines", 2))]
    script = [str(ROOT / "tests" / "worker.py"), "--run-name", "a", "--set", *SMALL, *SHORT, "optim.name=adamw"]
    machines = [subprocess.Popen([*command, "--machine_rank", str(rank), *script]) for rank in (0, 1)]
    assert [machine.wait(200) for machine in machines] == [0, 0]
    assert_close_runs("runs/a", "runs/alone")


@pytest.mark.skipif(torch.accelerator.is_available(), reason="these set-ups are right on a GPU")
def test_set_ups_that_would_train_something_else_are_refused():
    assert "Accelerate set up NO" in launch("fsdp2", "a", status=1, script=ROOT / "train.py")
    assert "flattened" in python("train.py", env={"ACCELERATE_USE_DEEPSPEED": "true"}, status=2)
    assert "train alone" in python("train.py", env={"SLURM_STEP_NUM_TASKS": "2"}, status=2)
    assert "launcher asks" in python(
        "train.py", "--set", "train.precision=fp32", env={"ACCELERATE_MIXED_PRECISION": "bf16"}, status=2
    )
    assert not Path("runs").exists()
