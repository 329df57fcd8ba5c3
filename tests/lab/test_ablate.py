import csv
import itertools
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from helpers import (
    ROOT,
    SHORT,
    SMALL,
    assert_same_run,
    column,
    edited_copy,
    file_server,
    free_port,
    jsonl,
    python,
    sentences,
    small,
    wait_for,
    warm_python,
)
from servers import Web
from test_diffusion import DIFFUSION, SUBCLASSES
from test_flops import IDEAS

import ablate
import scale
from flatlm.common import console, provenance
from flatlm.common.errors import RunError, UserError
from flatlm.lab import comparison, ledger, reports, sweep
from flatlm.lab.comparison import style_of
from flatlm.lab.points import read_points
from flatlm.lab.variants import Variant
from flatlm.lab.workers import Worker, WorkerError
from flatlm.monitoring import plots
from train import train


@pytest.fixture(autouse=True)
def no_plots(request, monkeypatch):
    """Drawing takes longer than training. The tests whose names speak of plots do draw."""
    if "plot" not in request.node.name:
        monkeypatch.setattr(comparison, "save", lambda *_: None)
        monkeypatch.setattr(ledger, "plot", lambda *_: None)


def run(capsys, monkeypatch, *arguments):
    data = f"data.path={jsonl('a.jsonl', sentences(200))}"
    monkeypatch.setattr(
        sys, "argv", ["ablate.py", "--name", "a", "--seeds", "1", "--set", *SMALL, *SHORT, data, *arguments]
    )
    ablate.main()
    with open("runs/a/results.csv", encoding="utf-8") as file:
        return "".join(capsys.readouterr()), list(csv.DictReader(file))


def test_a_config_equals_itself_and_runs_are_reused_only_for_the_same_code(capsys, monkeypatch):
    output, rows = run(capsys, monkeypatch, "--vary", "model.dropout=0.1,0.1", "--seeds", "2")
    assert "no difference" in output and "reused" not in output and rows[0]["val_loss"] != rows[1]["val_loss"]
    output, _ = run(capsys, monkeypatch, "--vary", "model.dropout=0.1,0.1", "--seeds", "2")
    assert output.count("(reused)") == 4 and "earlier" not in output and len(ledger.read(Path("runs"))) == 1
    monkeypatch.setitem(provenance.SOURCES, ROOT / "train.py", "edited")
    assert "reused" not in run(capsys, monkeypatch, "--vary", "model.dropout=0.1,0.1")[0]
    assert len(Path("runs/a/earlier/results.csv").read_text().splitlines()) == 5


@pytest.mark.slow
def test_crossed_variants_get_equal_tokens_and_bits_per_byte(capsys, monkeypatch):
    output, rows = run(capsys, monkeypatch, "--vary", "data.tokenizer=byte,char", "--vary", "train.batch_size=4,2")
    assert len(rows) == 4 and output.count("baseline") == 2 and "val_bits_per_byte" in rows[0]
    assert [float(row["tokens"]) for row in rows] == pytest.approx([768] * 4, abs=32)


@pytest.mark.slow
def test_tuning_has_its_own_seed_and_a_variant_may_diverge(capsys, monkeypatch):
    output, rows = run(capsys, monkeypatch, "--vary", "model.init_std=0.02,1e30", "--tune", "optim.lr=1e-5,1e-3")
    assert "optim.lr=1e-3, is at the edge" in output and "seed 1000000" in output
    assert "broken: diverged on 1 of 1" in output and [row["status"] for row in rows] == ["finished", "diverged"]


@pytest.mark.slow
def test_seeds_are_added_only_until_the_verdict_is_clear(capsys, monkeypatch):
    flags = ["--vary", "optim.lr=1e-4,1e-2", "--seeds", "3", "--max-seeds", "9", "--json", "out.json"]
    _, rows = run(capsys, monkeypatch, *flags)
    result = json.loads(Path("out.json").read_text())
    losses = [float(row["val_loss"]) for row in rows]
    assert (result["verdict"], result["seeds"], len(rows)) == ("better", 3, 6) and result["interval"][1] < 0
    assert result["difference"] == pytest.approx((sum(losses[3:6]) - sum(losses[:3])) / 3)
    assert [entry["verdict"] for entry in ledger.read(Path("runs"))] == ["better"]


FAULTY = """import time
from model import MLP
class Peeks(MLP):
    def forward(self, x):
        return super().forward(x.roll(-1, 1))
class Unbuildable(MLP):
    def __init__(self, config):
        raise KeyError("typo")
class Crashes(MLP):
    def forward(self, x):
        return 1 / 0 if self.training else super().forward(x)
class Hangs(MLP):
    def forward(self, x):
        return time.sleep(600) if self.training else super().forward(x)
"""


@pytest.mark.parametrize(
    ("name", "reason"),
    [("Peeks", "sees the future"), ("Unbuildable", "typo"), ("Crashes", "ZeroDivisionError"), ("Hangs", "hung")],
)
@pytest.mark.slow
def test_a_broken_variant_costs_only_itself(name, reason, capsys, monkeypatch):
    Path("faulty.py").write_text(FAULTY)
    flags = ["--vary", f"model.mlp=standard,faulty.py:{name}", "--json", "out.json"]
    _, rows = run(capsys, monkeypatch, *flags) if name != "Hangs" else hang(capsys, monkeypatch, flags)
    result = json.loads(Path("out.json").read_text())
    assert result["verdict"] == "broken" and reason in result["reason"] and rows[0]["status"] == "finished"


def hang(capsys, monkeypatch, flags):
    run(capsys, monkeypatch, "--vary", "model.mlp=standard")  # so that the time limit has only the hang to stop
    monkeypatch.setattr(sys, "executable", warm_python())
    return run(capsys, monkeypatch, *flags, "--timeout", "0.5")


@pytest.mark.slow
def test_branches_of_a_checkpoint_are_swept_and_a_branchs_plot_has_its_parents_curve(capsys, monkeypatch):
    monkeypatch.setattr(comparison.Comparison, "plot_curves", lambda *_: None)
    train(small("schedule.name=constant"), "base")
    flags = ["--from", "runs/base", "--cooldown", "4", "--vary", "optim.lr=1e-5,1e-2", "--seeds", "2"]
    monkeypatch.setattr(sys, "argv", ["ablate.py", *flags, "--json", "out.json"])
    ablate.main()
    result = json.loads(Path("out.json").read_text())
    assert result["difference"] < 0 and result["seeds"] == 2 and Path("runs/ledger.png").exists()
    branches = list(Path("runs/ablate-optim.lr/runs").iterdir())
    assert [column(branch, "step") for branch in branches] == [[7, 8, 9, 10]] * 4
    figure = {}
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, *_, **__: figure.setdefault("loss", self))
    plots.plot(branches[0])
    lines = {line.get_label(): list(line.get_ydata()) for line in figure["loss"].axes[0].lines}
    assert (lines["parent's loss"], lines["loss"]) == (column("runs/base", "loss"), column(branches[0], "loss"))


def test_a_name_that_is_a_path_is_refused(capsys, monkeypatch):
    with pytest.raises(UserError, match="not a path"):
        run(capsys, monkeypatch, "--vary", "optim.lr=1,2", "--name", "../out")
    assert not Path("runs").exists()


@pytest.mark.slow
def test_at_equal_time_whole_configs_get_the_time_that_the_first_takes(capsys, monkeypatch):
    for name in ("muon", "adamw"):
        Path(f"{name}.yaml").write_text(f"optim.name: {name}")
    output, _ = run(capsys, monkeypatch, "--vary", "config=muon.yaml,adamw.yaml", "--equal", "time")
    minutes = {
        folder: json.loads((folder / "run.json").read_text())["minutes"] for folder in Path("runs/a/runs").iterdir()
    }
    [own] = [json.loads((folder / "summary.json").read_text()) for folder in minutes if not minutes[folder]]
    assert [60 * m for m in minutes.values() if m] == pytest.approx([own["tokens"] / own["tokens_per_sec"]] * 2)
    assert "broken" not in output


GREEDY = """import dataclasses
from objectives import NextToken
@dataclasses.dataclass
class Greedy(NextToken):
    times: int = 3
    def steps_per_draw(self):
        return self.times
"""


@pytest.mark.slow
def test_a_variant_that_draws_more_tokens_gets_no_verdict_until_that_is_asked_for(capsys, monkeypatch):
    Path("mine.py").write_text(GREEDY)
    flags = ["--vary", "objective=pretrain,mine.py:Greedy", "--seeds", "2"]
    output, _ = run(capsys, monkeypatch, *flags)
    assert re.search(r"2,\d+ tokens, and the baseline on 7\d+. To compare them anyway, add --equal nothing", output)
    assert run(capsys, monkeypatch, *flags, "--equal", "nothing")[0].count("(reused)") == 4
    first, second = ledger.read(Path("runs"))
    assert (first["verdict"], first["difference"]) == ("broken", None) and second["difference"] < 0
    monkeypatch.setattr(sys, "argv", ["ablate.py", *map(str, Path("runs/a/runs").glob("*seed0*")), "--trust-code"])
    ablate.main()
    assert "not at equal cost" in capsys.readouterr().out


@pytest.mark.slow
def test_a_branch_is_judged_by_the_tokens_after_its_fork(capsys, monkeypatch):
    Path("mine.py").write_text(GREEDY)
    train(small("schedule.name=constant", "train.max_steps=60", "objective=mine.py:Greedy", "log.interval=60"), "base")
    flags = ["--from", "runs/base", "--cooldown", "2", "--vary", "loss.args={times: 1},{times: 3}", "--seeds", "1"]
    monkeypatch.setattr(sys, "argv", ["ablate.py", *flags, "--trust-code"])
    ablate.main()
    assert "768 tokens, and the baseline on 256" in capsys.readouterr().out


@pytest.mark.slow
def test_equal_flops_holds_in_tuning_too(capsys, monkeypatch):
    flags = ["--vary", "model.n_layers=2,1", "--tune", "train.batch_size=4,2", "--equal", "flops"]
    output, rows = run(capsys, monkeypatch, "train.max_steps=12", *flags)
    rows += csv.DictReader(Path("runs/a/tuning.csv").read_text().splitlines())
    assert [float(row["flops"]) for row in rows] == pytest.approx([float(rows[0]["flops"])] * 6, rel=0.03)
    assert "broken" not in output


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["objective=pretrain,mine.py:Twice", "model.architecture=standard,mine.py:Skips"])
def test_equal_flops_goes_by_the_flops_that_were_counted(axis, capsys, monkeypatch):
    Path("mine.py").write_text(IDEAS)
    output, (plain, other) = run(capsys, monkeypatch, "train.max_steps=20", "--vary", axis, "--equal", "flops")
    assert float(other["flops"]) == pytest.approx(float(plain["flops"]), rel=0.06) and "broken" not in output
    ratio = int(other["tokens"]) / int(plain["tokens"])
    assert ratio == pytest.approx(0.5, rel=0.01) if "Twice" in axis else ratio > 1.1


@pytest.mark.slow
def test_a_corrected_budget_leaves_the_stages_of_the_batch_size_at_their_share_of_the_tokens(capsys, monkeypatch):
    Path("mine.py").write_text(IDEAS)
    settings = ["train.max_tokens=5120", "train.batch_size=[[0, 1], [0.5, 4]]", "--equal", "flops"]
    output, (plain, twice) = run(capsys, monkeypatch, *settings, "--vary", "objective=pretrain,mine.py:Twice")
    assert int(twice["tokens"]) == pytest.approx(int(plain["tokens"]) / 2, abs=128) and "broken" not in output
    steps = [json.loads(path.read_text())["steps"] for path in Path("runs/a/runs").glob("*/summary.json")]
    assert sorted(steps) == pytest.approx([40 + 10, 80 + 20, 80 + 20], abs=3)  # of 32 tokens, and then of 128


@pytest.mark.slow
def test_an_elbo_is_ranked_against_an_elbo_and_never_against_a_cross_entropy(capsys, monkeypatch):
    output, _ = run(capsys, monkeypatch, *DIFFUSION, "--vary", "loss.args.block=2,4")
    assert "no difference" in output and "broken" not in output
    Path("plain.yaml").write_text("seed: 0")
    Path("masked.yaml").write_text("\n".join(setting.replace("=", ": ") for setting in DIFFUSION))
    output, rows = run(capsys, monkeypatch, "--vary", "config=plain.yaml,masked.yaml")
    assert "not comparable" in output and "check.py fails" not in output and len(rows) == 2
    with pytest.raises(UserError, match="loss_kind=as config=masked.yaml"):
        read_points(Path("runs/a"), [], pool=True)
    monkeypatch.setattr(sys, "argv", ["scale.py", "run", "--vary", "config=plain.yaml,masked.yaml"])
    with pytest.raises(UserError, match="masked.yaml.*plain.yaml.*without --vary"):
        scale.main()
    Path("mine.py").write_text(SUBCLASSES)
    with pytest.raises(UserError, match="mine.py:Validates.*--tune"):
        run(capsys, monkeypatch, "--tune", "objective=pretrain,mine.py:Validates")


@pytest.mark.slow
def test_a_branch_runs_no_objective_that_only_its_checkpoint_names(monkeypatch):
    Path("mine.py").write_text(IDEAS)
    train(small("objective=mine.py:Twice", "train.max_steps=1"), "base")
    Path("mine.py").write_text(IDEAS + "open('ran', 'w').close()")
    monkeypatch.setattr(sys, "argv", ["ablate.py", "--from", "runs/base", "--vary", "optim.lr=0.1,0.2"])
    with pytest.raises(UserError, match="--trust-code"):
        ablate.main()
    assert not Path("ran").exists()


@pytest.mark.slow
def test_no_table_plot_ledger_or_name_holds_the_secret_of_a_url(capsys, monkeypatch):
    monkeypatch.setattr(
        comparison, "save", lambda axes, _: print(axes.get_xticklabels(), axes.get_legend_handles_labels())
    )
    jsonl("b.jsonl", sentences(100, seed=1))
    with file_server(".", Web) as server:
        urls = [server.url.replace("//", "//me:SECRET@") + f"/a.jsonl?token=SECRET{n}" for n in (1, 2)]
        axis = f"data.path={','.join(urls)}"
        output, rows = run(capsys, monkeypatch, "data.val_path=b.jsonl", "--vary", axis, "--json", "runs/out.json")
        assert [row["variant"] for row in rows] == [f"data.path={server.url}/a.jsonl{n}" for n in ("", " (2)")]
        output += run(capsys, monkeypatch, "data.val_path=b.jsonl", "--tune", axis)[0]
    train(small("data.path=a.jsonl"), "local")
    monkeypatch.setattr(sys, "argv", ["ablate.py", "runs/local", *map(str, Path("runs/a/runs").iterdir())])
    ablate.main()
    assert "SECRET" not in output + "".join(capsys.readouterr()) + str(list(Path("runs").rglob("*")))
    for path in Path("runs").rglob("*"):
        if path.is_file() and path.name != "code.diff" and b"SECRET" in path.read_bytes():
            assert path.name == "config.yaml" and not path.stat().st_mode & 0o077  # a resume needs it


def test_losses_on_different_text_get_no_verdict(capsys, monkeypatch):
    monkeypatch.setattr(console, "listeners", [(said := []).append])
    output, _ = run(capsys, monkeypatch, "--vary", "data.val_fraction=0.1,0.2")
    assert "will get no verdict" in "".join(said).partition("seed 0: finished")[0]
    assert re.search("broken: not comparable.*data.val_path", output)


def test_the_weights_of_a_mixture_are_compared_on_the_same_text(capsys, monkeypatch):
    jsonl("b.jsonl", sentences(300))
    mixture = ["data.path=null", "data.sources=[{path: a.jsonl}, {path: b.jsonl}]", "optim.lr=0"]
    output, rows = run(capsys, monkeypatch, *mixture, "--vary", "data.sources.a.weight=1,3,0")
    assert len({row["val_loss"] for row in rows}) == 1 and output.count("no difference") == 2
    assert "not comparable" not in output


@pytest.mark.parametrize(
    ("code", "reason"),
    [("1 / 0", "ZeroDivision"), ("os.kill(os.getpid(), 9)", "status -9"), ("time.sleep(600)", "hung")],
)
def test_a_worker_is_kept_between_calls_and_replaced_after_a_failure(code, reason):
    Path("calls.py").write_text(f"import os, time\nfrom os import getpid\ndef fail():\n    print('noise')\n    {code}")
    with Worker("calls.py", []) as worker:
        first = worker.call("getpid", None)
        assert worker.call("getpid", None) == first
        with pytest.raises(WorkerError, match=reason):
            worker.call("fail", 1 if reason == "hung" else None)
        assert worker.call("getpid", None) != first and not psutil.pid_exists(first)


def test_a_run_that_ran_out_of_time_is_continued_not_compared(capsys, monkeypatch):
    for _ in range(2):
        with pytest.raises(RunError, match="out of time.*same command"):
            run(capsys, monkeypatch, "train.max_minutes=1e-9", "--vary", "model.dropout=0,0.1")
    [summary] = Path("runs/a/runs").glob("*/summary.json")
    assert json.loads(summary.read_text())["steps"] == 2


@pytest.mark.slow
def test_an_edit_to_what_a_run_imports_retrains_it_and_another_script_does_not(capsys, monkeypatch):
    Path("ideas").mkdir()
    Path("ideas/mine.py").write_text("from my_base import Base\nclass Mine(Base): ...")
    Path("ideas/my_base.py").write_text("from objectives import NextToken as Base")
    vary = ["--vary", "objective=pretrain,ideas/mine.py:Mine"]
    assert "no difference" in run(capsys, monkeypatch, *vary)[0]
    Path("ideas/unrelated.py").write_text("X = 1")
    assert run(capsys, monkeypatch, *vary)[0].count("(reused)") == 2
    Path("ideas/my_base.py").write_text("from objectives import NextToken as Base  # edited")
    output = run(capsys, monkeypatch, *vary)[0]
    assert output.count("(reused)") == 1
    assert {"flatlm/layers/head.py", "train.py", "objectives.py", "rewards.py"} <= provenance.code_files([]).keys()
    assert "ablate.py" not in provenance.code_files([])


@pytest.mark.slow
def test_results_name_what_varied_and_tuning_is_reported_and_plotted(capsys, monkeypatch):
    grid = ["--vary", "optim.name=adamw,muon", "--tune", "optim.lr=1e-3,1e-2", "--seeds", "1"]
    output, rows = run(capsys, monkeypatch, *grid)
    assert [(row["optim.name"], row["optim.lr"]) for row in rows] == [("adamw", "1e-2"), ("muon", "1e-2")]
    assert int(rows[0]["non_embedding_parameters"]) == 2 * 12 * 32**2 + 257 * 32
    assert float(rows[0]["flops"]) > 6 * int(rows[0]["non_embedding_parameters"]) * int(rows[0]["tokens"])
    assert output.count("(best)") == 2
    files = {path.name for path in Path("runs/a").iterdir()}
    assert {"table.md", "curves.csv", "tuning.png", "tokens.png", "seconds.png", "flops.png"} <= files
    assert len(Path("runs/a/tuning.csv").read_text().splitlines()) == 5
    again = run(
        capsys, monkeypatch, "optim.grad_clip=0.5", "optim.lr=0.1", "--vary", "optim.name=adamw,muon", "--seeds", "1"
    )[0]
    assert "reused" not in again


def test_a_grids_first_axis_is_the_colour_and_its_second_the_dashes():
    grid = [Variant("", choice, None) for choice in itertools.product("ab", "xyz")]
    styles = [style_of(variant, grid) for variant in grid]
    assert [style["color"] for style in styles] == ["C0"] * 3 + ["C1"] * 3
    assert [style["linestyle"] for style in styles] == ["-", "--", ":"] * 2


def test_runs_that_exist_are_grouped_by_their_settings_and_paired_by_seed(capsys, monkeypatch):
    losses = {}
    for name, seed in itertools.product(("slow", "fast"), (0, 1)):
        config = small(f"seed={seed}", f"optim.lr={0.01 if name == 'fast' else 0.0001}")
        losses[f"runs/{name}{seed}"] = train(config, f"{name}{seed}")["final_val_loss"]
    train(small("train.stop_after_step=3", "eval.interval=3"), "stopped")
    train(small("data.val_fraction=0"), "blind")
    with pytest.raises(RunError):
        train(small("model.init_std=1e30"), "broken")
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["ablate.py", *losses, "runs/stopped", "runs/blind", "runs/broken"])
    ablate.main()
    output = capsys.readouterr().out
    a, b, c, d = losses.values()
    assert re.search(r"optim.lr +0.0001 +0.01 +0.01", output) and "model.d_model" not in output
    assert "a run has no val_loss" in output and "diverged on 1 of 1" in output
    assert f"{(c + d - a - b) / 2:+.4f} (" in output and "stopped has not finished" in output
    table = Path("runs/comparison/table.md").read_text()
    monkeypatch.setattr(sys, "argv", ["ablate.py", "runs/slow0", "runs/fast1"])
    ablate.main()
    assert Path("runs/comparison/table.md").read_text() == table
    assert "not paired" in Path("runs/comparison-2/table.md").read_text()


def test_any_name_is_in_the_legend():
    axes = reports.new_axes()
    axes.plot([1], **style_of(variant := Variant("_base $x$", (), None), [variant]))
    assert [text.get_text().strip() for text in axes.legend().get_texts()] == [r"_base \$x\$"]


def test_each_worker_gets_one_of_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [env["CUDA_VISIBLE_DEVICES"] for env in sweep.environments(torch.device("cuda"), 0)] == ["3", "5"]


@pytest.mark.in_ci("15")
@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_jobs_side_by_side_save_when_stopped_and_end_as_they_would_one_by_one(stop):
    grid = ["--vary", "model.dropout=0,0.1", "--seeds", "1", "--set", *SMALL, *SHORT, "train.max_steps=300"]
    process = subprocess.Popen([warm_python(), ROOT / "ablate.py", "--name", "two", "--jobs", "2", *grid])
    wait_for(lambda: len(list(Path("runs/two").glob("runs/*/metrics.csv"))) == 2, process)
    wait_for(lambda: len(list(Path("runs/two").glob("runs/*/pid"))) == 2, process)
    workers = [psutil.Process(int(path.read_text())) for path in Path("runs/two").glob("runs/*/pid")]
    process.send_signal(stop)
    assert process.wait(60) != 0
    psutil.wait_procs(workers, 10)
    assert not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers)
    assert len(list(Path("runs/two").glob("runs/*/checkpoint-0*"))) == 2
    if stop == signal.SIGTERM:  # the workers have saved alike in both cases, so one shows that they resume
        python("ablate.py", "--name", "two", "--jobs", "2", *grid)
        python("ablate.py", "--name", "one", "--jobs", "1", *grid)
        for path in Path("runs/one/runs").iterdir():
            assert_same_run(path, Path("runs/two/runs", path.name))


@pytest.mark.full
def test_under_a_launcher_every_process_joins_in_each_run():
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_port", free_port()]
    output = python(
        *torchrun, ROOT / "ablate.py", "--vary", "optim.lr=0.01,0.02", "--seeds", 1, "--set", *SMALL, *SHORT
    )
    assert output.count("baseline") == 1


def test_the_same_weights_score_the_same_at_any_batch_size(capsys, monkeypatch):
    output, rows = run(capsys, monkeypatch, "optim.lr=0", "--vary", "train.batch_size=4,3", "--seeds", "1")
    assert float(rows[0]["val_loss"]) == pytest.approx(float(rows[1]["val_loss"]), abs=1e-6)
    assert "not comparable" not in output


def test_a_name_is_never_a_formula():
    text = reports.as_csv([{"variant": "=1+1", "@score": -1.5, "tuned": "a\rb"}])
    assert text == "variant,'@score,tuned\n'=1+1,-1.5,a\\x0db\n"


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
