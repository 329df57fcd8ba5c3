import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import SHORT, SMALL, edited_copy, jsonl, python, sentences
from scipy import stats

import ablate
from flatlm.common import provenance
from flatlm.common.console import RunError
from flatlm.tools.comparison import paired, verdict, write_csv


def run(capsys, monkeypatch, *arguments):
    data = f"data.path={jsonl('a.jsonl', sentences(200))}"
    monkeypatch.setattr(
        sys, "argv", ["ablate.py", "--name", "a", "--seeds", "2", "--set", *SMALL, *SHORT, data, *arguments]
    )
    ablate.main()
    with open("runs/a/results.csv", encoding="utf-8") as file:
        return "".join(capsys.readouterr()), list(csv.DictReader(file))


def test_the_interval_is_that_of_a_paired_t_test():
    a, b = np.array([1.0, 2.1, 3.3, 4.0]), np.array([1.2, 2.2, 3.4, 4.3])
    difference, margin = paired(a, b)
    assert (difference - margin, difference + margin) == pytest.approx(stats.ttest_rel(a, b).confidence_interval())
    assert [verdict(a, b), verdict(b, a), verdict(a[:2], b[:2])] == [
        "better",
        "worse",
        "these seeds cannot tell them apart",
    ]


def test_a_config_equals_itself_and_runs_are_reused_only_for_the_same_code(capsys, monkeypatch):
    output, rows = run(capsys, monkeypatch, "--vary", "model.dropout=0.1,0.1")
    assert "no difference" in output and "reused" not in output and rows[0]["val_loss"] != rows[1]["val_loss"]
    assert {"table.md", "curves.csv", "tokens.png", "seconds.pdf", "flops.png"} <= {
        p.name for p in Path("runs/a").iterdir()
    }
    assert run(capsys, monkeypatch, "--vary", "model.dropout=0.1,0.1")[0].count("(reused)") == 4
    monkeypatch.setattr(provenance, "CODE", "edited")
    assert "reused" not in run(capsys, monkeypatch, "--vary", "model.dropout=0.1,0.1")[0]


def test_crossed_variants_get_equal_tokens_and_bits_per_byte(capsys, monkeypatch):
    output, rows = run(capsys, monkeypatch, "--vary", "data.tokenizer=byte,char", "--vary", "train.batch_size=4,2")
    assert len(rows) == 8 and output.count("baseline") == 2 and "val_bits_per_byte" in rows[0]
    assert [float(row["tokens"]) for row in rows] == pytest.approx([768] * 8, abs=32)


def test_tuning_has_its_own_seed_and_a_variant_may_diverge(capsys, monkeypatch):
    varied = ["--vary", "model.init_std=0.02,1e30", "--tune", "optim.lr=1e-5,1e-4,1e-3"]
    output, rows = run(capsys, monkeypatch, *varied)
    assert "optim.lr=1e-3, is at the edge" in output and "seed 1000000" in output and "diverged on 2 of 2" in output
    assert [row["status"] for row in rows] == ["finished", "finished", "diverged", "diverged"]


def test_whole_configs_at_equal_time_get_steps_from_their_measured_speed(capsys, monkeypatch):
    for name in ("muon", "adamw"):
        Path(f"{name}.yaml").write_text(f"optim.name: {name}")
    _, rows = run(capsys, monkeypatch, "--vary", "config=muon.yaml,adamw.yaml", "--equal", "time", "--seconds", "0.2")
    [probe] = Path("runs/a/runs").glob("config=adamw.yaml_timing*/summary.json")
    assert float(rows[-1]["tokens"]) == pytest.approx(0.2 * json.loads(probe.read_text())["tokens_per_sec"], abs=128)


def test_losses_on_different_text_get_no_verdict(capsys, monkeypatch):
    assert "not comparable" in run(capsys, monkeypatch, "--vary", "data.val_fraction=0.1,0.2")[0]


def test_a_run_that_ran_out_of_time_is_continued_not_compared(capsys, monkeypatch):
    for _ in range(2):
        with pytest.raises(RunError, match="out of time. Run the same"):
            run(capsys, monkeypatch, "train.max_minutes=1e-9", "--vary", "model.dropout=0,0.1")
    [summary] = Path("runs/a/runs").glob("*/summary.json")
    assert json.loads(summary.read_text())["steps"] == 2


def test_an_edit_to_what_a_run_imports_retrains_it_and_says_so_and_another_script_does_not(capsys, monkeypatch):
    Path("ideas").mkdir()
    Path("ideas/mine.py").write_text("from my_base import Base\nclass Mine(Base): ...")
    Path("ideas/my_base.py").write_text("from objectives import NextToken as Base")
    vary = ["--vary", "objective=pretrain,ideas/mine.py:Mine"]
    assert "no difference" in run(capsys, monkeypatch, *vary)[0]
    Path("ideas/unrelated.py").write_text("X = 1")
    assert run(capsys, monkeypatch, *vary)[0].count("(reused)") == 4
    Path("ideas/my_base.py").write_text("from objectives import NextToken as Base  # edited")
    output = run(capsys, monkeypatch, *vary)[0]
    assert output.count("(reused)") == output.count("because ideas/my_base.py changed") == 2
    assert {"flatlm/layers/head.py", "train.py"} <= provenance.code_files([]).keys()
    assert "ablate.py" not in provenance.code_files([])


def test_a_name_is_never_a_formula():
    write_csv(Path("a.csv"), [{"variant": "=1+1", "score": -1.5}])
    assert Path("a.csv").read_text() == "variant,score\n'=1+1,-1.5\n"


@pytest.mark.slow
def test_a_run_records_its_commit_and_uncommitted_edits():
    fork = edited_copy("fork")
    git = ["git", "-C", fork, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "start"]):
        subprocess.run(git + arguments, check=True)
    (fork / "idea.py").write_text("IDEA = 1\n")
    (fork / "check.py").write_text("EDITED = 1\n")
    python(fork / "train.py", "--set", *SMALL, *SHORT)
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert json.loads(Path("runs/tiny/summary.json").read_text())["git_commit"] == head
    assert {"+IDEA = 1", "+EDITED = 1"} <= set(Path("runs/tiny/code.diff").read_text().split("\n"))
