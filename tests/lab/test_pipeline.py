"""pipeline.py, as a user runs it."""

import json
from pathlib import Path

import pytest
from helpers import assert_same_run, jsonl, python, sentences

import flatlm
from pipeline import verbatim

pytestmark = pytest.mark.slow
TINY = ["model.width_per_layer=16", "model.head_dim=16", "data.bpe_vocab_size=300", "data.seq_len=64"]
TINY += ["train.max_steps=6", "train.batch_size=4", "log.plot=false", "log.sample_interval=0", "train.precision=fp32"]


@pytest.fixture
def flags():
    chats = [{"instruction": text, "output": text} for text in sentences(60, longest=3)]
    folder = Path("bundle/eval_data")
    folder.mkdir(parents=True)
    jsonl(folder / "a.jsonl", [{"query": text, "choices": ["a", "b"], "gold": 0} for text in sentences(4)])
    task = {"label": "a", "dataset_uri": "a.jsonl", "num_fewshot": [0], "icl_task_type": "multiple_choice"}
    Path("bundle/core.yaml").write_text(json.dumps({"icl_tasks": [task]}))
    Path("bundle/eval_meta_data.csv").write_text("Eval Task,Random baseline\na,50\n")
    data = [
        "--text",
        jsonl("text.jsonl", [{"text": text} for text in sentences(400)]),
        "--chats",
        jsonl("c.jsonl", chats),
    ]
    return ["--depth", "1", *data, "--core", "bundle", "--set", *TINY]


def files(folder):
    """The files of the stages. Each launch scores the model again, and writes the report."""
    found = (path for path in Path(folder).glob("*/**/*") if "scores.jsonl" not in path.name and path.is_file())
    return {path: path.stat().st_mtime_ns for path in found}


def test_it_goes_on_where_it_stopped_redoes_nothing_and_reports(flags):
    python("pipeline.py", "--out", "whole", *flags)
    said = python("pipeline.py", "--out", "parts", *flags, "train.stop_after_step=2", status=1)
    assert "step 2" in said and "--resume" in said
    assert "step 3" in python("pipeline.py", "--out", "parts", *flags, "train.stop_after_step=3", "--resume", status=1)
    python("pipeline.py", "--out", "parts", *flags)
    for stage in ("pretrain", "sft"):
        assert_same_run(f"whole/{stage}", f"parts/{stage}")

    before, report = files("parts"), Path("parts/report.md").read_text()
    python("pipeline.py", "--out", "parts", *flags, "train.micro_batch_size=1")
    assert json.loads(Path("parts/sft/summary.json").read_text())["precision"] == "fp32"
    assert files("parts") == before and Path("parts/report.md").read_text() == report
    summary = json.loads(Path("parts/pretrain/summary.json").read_text())
    assert f"| {summary['tokens']:,} |" in report and f"{summary['best_val_bits_per_byte']:.4f}" in report
    assert "generate.py parts/sft --chat" in report and "not a CORE score" in report
    [reply] = flatlm.load("parts/sft").chat(["Hello! Who are you?"], 100, temperature=0.6)
    assert verbatim(f"Model: {reply}") in report
    assert "model.depth" in python("pipeline.py", "--out", "parts", *flags, "--depth", "2", status=2)
    assert "train.max_steps" in python("pipeline.py", "--out", "parts", *flags, "train.max_steps=12", status=2)
    assert files("parts") == before
    Path("parts/pretrain").rename("elsewhere")
    assert "parts/sft" in python("pipeline.py", "--out", "parts", *flags, status=2)


def test_a_dry_run_writes_nothing_and_bad_chats_are_found_before_pretraining(flags):
    said = python("pipeline.py", "--dry-run", *flags)
    assert "1,536 tokens" in said and "GB" in said and "hours" in said
    assert "text.jsonl" in python("pipeline.py", *flags, "--chats", "text.jsonl", status=2)
    assert not Path("runs").exists()


def test_without_a_network_or_files_it_names_the_flags_before_any_work():
    said = python("pipeline.py", "--depth", "2", status=2, env={"HF_HUB_OFFLINE": "1"})
    assert "--text" in said and "--chats" in said and not Path("runs").exists()


@pytest.mark.full
def test_it_runs_on_two_processes(flags):
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "flatlm", "pipeline"]
    python(*launch, *flags)
    assert json.loads(Path("runs/depth-1/sft/summary.json").read_text())["world_size"] == 2
    assert "2 x " in Path("runs/depth-1/report.md").read_text()
