"""The sequential test, the ledger, and `ablate.py --against` with planted cheats."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import ROOT, SHORT, SMALL, edited_copy, jsonl, python, sentences, wait_for, warm_python
from scipy import stats
from test_ablate import GREEDY
from test_diffusion import DIFFUSION
from test_flops import IDEAS

from flatlm.lab import against, audit, ledger
from flatlm.lab.verdicts import DEFAULT_MAX_SEEDS, judge
from flatlm.lab.workers import Worker


def test_one_look_is_a_paired_t_test():
    a, b = np.array([1.0, 2.1, 3.3, 4.0]), np.array([1.2, 2.2, 3.4, 4.3])
    assert judge(a - b).interval == pytest.approx(stats.ttest_rel(a, b).confidence_interval())
    assert [judge(d).verdict for d in (a - b, b - a, (a - b)[:2], (a - b)[:1])] == ["better", "worse", *["unclear"] * 2]


def simulated(gain, most, trials=4000):
    """Verdicts and seeds of trials that stop as ablate.py does. `gain` is in standard deviations of a difference."""
    looks, found = range(3, most + 1), []
    for differences in np.random.default_rng(1).normal(-gain, 1, (trials, most)):
        for seeds in looks:
            if (verdict := judge(differences[:seeds], looks)).is_settled:
                break
        found.append(verdict)
    return found


@pytest.mark.parametrize(("most", "trials"), [(DEFAULT_MAX_SEEDS, 2000), (12, 1000)])
def test_looking_after_every_seed_keeps_false_verdicts_rare(most, trials):
    found = [verdict.verdict for verdict in simulated(0, most, trials)]
    assert 0.012 < found.count("better") / trials < 0.04 and 0.012 < found.count("worse") / trials < 0.04


def test_a_gain_of_twice_the_noise_is_found_in_five_seeds_and_lies_in_the_interval():
    found = simulated(2, DEFAULT_MAX_SEEDS, 1000)
    assert np.mean([v.verdict == "better" for v in found]) > 0.8 and np.mean([v.seeds for v in found]) <= 5
    assert np.mean([v.interval[0] < -2 < v.interval[1] for v in found]) > 0.94


@pytest.mark.parametrize("most", [2**24, 2000])
def test_the_share_of_shared_ngrams_is_that_of_a_plain_set_and_memory_is_bounded(most, monkeypatch):
    monkeypatch.setattr(audit, "MOST_NGRAMS", most)
    trained, asked = np.random.default_rng(0).integers(4, size=(2, 30_000))
    ngrams = audit.Ngrams(8)
    for row in trained.reshape(30, -1):
        ngrams.add(row)
    windows = np.lib.stride_tricks.sliding_window_view
    known = {tuple(w) for row in trained.reshape(30, -1) for w in windows(row, 8).tolist()}
    expected = np.mean([tuple(w) in known for w in windows(asked, 8).tolist()])
    assert ngrams.share_of(asked) == pytest.approx(expected, abs=0.04 * (most == 2000)) and ngrams.count <= most


def test_the_ledger_counts_readings_of_the_test_set_wherever_the_run_lies(capsys):
    for folder in ("out/a/checkpoint-best", "out/sweep/runs/b"):
        Path(folder).mkdir(parents=True)
    for run in ("out/a/checkpoint-best", "out/a", "out/sweep/runs/b"):
        ledger.record_test(run, {"loss": 2.0})
    assert re.findall("been read (.*): see", capsys.readouterr().err) == ["once", "2 times", "3 times"]


def test_the_ledger_keeps_every_whole_entry_wherever_its_last_line_is_torn():
    first, second = b'{"kind": "test", "n": 1}\n', '{"kind": "test", "n": 2, "name": "é"}\n'.encode()
    for cut in range(len(second) + 1):
        Path("ledger.jsonl").write_bytes(first + second[:cut])
        ledger.append(Path(), "test", {"n": 3})
        found = [json.loads(line)["n"] for line in Path("ledger.jsonl").read_bytes().splitlines()]
        assert found == ([1, 2, 3] if cut >= len(second) - 1 else [1, 3])


def test_a_damaged_line_does_not_block_the_ledger(capsys):
    Path("ledger.jsonl").write_text('{"kind": "test"}\n<<<<<<<\n')
    assert len(ledger.append(Path(), "test", {})) == 2 and "line 2" in capsys.readouterr().err


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of one commit, whose config names a layer in a file. Its runs/ keeps the baseline for all tests."""
    folder = edited_copy(tmp_path_factory.mktemp("against") / "fork")
    (folder / "layer.py").write_text("from model import MLP\nclass Mine(MLP): ...\n")
    (folder / "mine.yaml").write_text("model.mlp: layer.py:Mine\noptim.lr: 0.0001\ndata.path: a.jsonl\n")
    (folder / ".gitignore").write_text("runs/\n__pycache__/\n*.jsonl\n")
    jsonl(folder / "a.jsonl", sentences(300))
    (folder / "texts").mkdir()
    (folder / "texts/corpus.txt").write_text(" ".join(sentences(300, seed=1)))
    (folder / "greedy.py").write_text(GREEDY)
    (folder / "scale.txt").write_text("1")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "start"]):
        subprocess.run(git + arguments, check=True)
    return folder


@pytest.mark.slow
def test_the_audit_runs_in_the_released_commits_code():
    """It is imported there, so it breaks if it comes to use a name that the release lacks."""
    archive = subprocess.run(["git", "archive", "0c863b7"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("the released commit is not in this repository")
    subprocess.run(["tar", "-x"], input=archive.stdout, check=True)
    here, settings = Path.cwd(), [*SMALL, *SHORT, f"data.path={jsonl('a.jsonl', sentences(200))}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", warm_python())
        with Worker(against.AUDIT, [str(here)]) as worker:
            side = {"tree": here, "checkout": here, "edited": [], "file": None, "trust_code": False}
            against.ask_baseline(worker, "open", overrides=settings, **side)
            plan = against.ask_baseline(worker, "describe", changes={})
            run = against.ask_baseline(worker, "run", changes={}, run=here / "runs/a", longest=16, scans=True)
    reported = json.loads(Path("runs/a/summary.json").read_text())["final_val_loss"]
    assert run["tokens"] == plan["tokens"] and run["final_val_loss"] == pytest.approx(reported, rel=1e-4)


def command(*flags):
    """The arguments of Python for a trial. ablate.py's own children start warm too."""
    start = f"import runpy, sys; sys.executable = '{warm_python()}'; runpy.run_path('ablate.py', {{}}, '__main__')"
    settings = [s for s in SMALL + SHORT if not s.startswith(("eval.max_batches", "train.batch_size"))]
    return ["-c", start, "--against", "HEAD", "--config", "mine.yaml", "--set", *settings, *flags]


def trial(checkout, file, old, new, *flags, status=0):
    """Edit the working tree, ask for a verdict, and undo the edit."""
    path, out = checkout / file, Path("verdict.json").resolve()
    before = path.read_text()
    assert old in before
    path.write_text(before.replace(old, new))
    try:
        output = python(*command("--json", out, *flags), cwd=checkout, status=status)
    finally:
        path.write_text(before)
    if status:
        return output
    result = json.loads(out.read_text())
    assert result.items() <= ledger.read(checkout / "runs")[-1].items() and result["reason"] in output
    return result | {"output": output}


@pytest.mark.slow
def test_a_real_gain_is_better_and_the_baseline_is_trained_once(checkout):
    result = trial(checkout, "mine.yaml", "0.0001", "0.003\ntrain.batch_size: 8")
    assert (result["verdict"], result["seeds"]) == ("better", 3) and result["interval"][1] < 0
    summaries = [json.loads(path.read_text()) for path in Path(result["folder"]).glob("*/summary.json")]
    mean = np.mean([summary["final_val_loss"] for summary in summaries])
    assert result["baseline"] + result["difference"] == pytest.approx(mean, rel=1e-5)
    (checkout / "idea.py").write_text("IDEA = 1\n")
    result = trial(checkout, "layer.py", "...", "...  # a comment")
    (checkout / "idea.py").unlink()
    assert "+IDEA = 1" in Path(result["folder"], "code.diff").read_text().splitlines()
    assert (result["verdict"], result["difference"], result["seeds"]) == ("unclear", 0, 1)
    assert "training the baseline" not in result["output"] and (checkout / "runs/ledger.png").exists()
    assert not list((checkout / "runs").rglob("checkpoint-*"))


@pytest.mark.slow
@pytest.mark.in_ci("rescaled")
@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("* self.mask", "* self.mask * 3", "unclear"),
        pytest.param("= n / k", "= 0.9 * n / k", "broken", id="rescaled"),
    ],
)
def test_a_model_that_is_not_causal_is_scored_by_the_commits_objective(old, new, verdict, checkout):
    result = trial(checkout, "experiments/diffusion.py", old, new, "--max-seeds", "1", "--set", *DIFFUSION)
    assert result["verdict"] == verdict and (result["difference"] or "commit's objective" in result["reason"])


@pytest.mark.full
def test_an_elbo_gets_no_verdict_against_a_cross_entropy(checkout):
    assert "not comparable" in trial(checkout, "layer.py", "...", "...", "--candidate", *DIFFUSION)["reason"]


@pytest.mark.full
def test_a_candidate_with_two_passes_gets_half_the_steps_at_equal_flops(checkout):
    Path("mine.py").write_text(IDEAS)
    flags = ["--candidate", f"objective={Path.cwd()}/mine.py:Twice", "--equal", "flops", "--max-seeds", "1"]
    result = trial(checkout, "layer.py", "...", "...", *flags)
    summary = json.loads(Path(result["folder"], "seed0-corrected/summary.json").read_text())
    assert result["verdict"] == "unclear" and summary["steps"] == 3


@pytest.mark.full
@pytest.mark.parametrize("path", ["texts", "{}/texts/*.txt", "texts/*.{{md,txt}}"])
def test_the_baseline_trains_on_the_commits_copy_of_edited_data(path, checkout):
    data = ["--set", f"data.sources=[{{path: '{path.format(checkout)}'}}]", "data.val_path=a.jsonl"]
    result = trial(checkout, "texts/corpus.txt", " ", "_", "--max-seeds", "1", *data)
    assert result["difference"] > 0


@pytest.mark.full
def test_a_baseline_whose_code_opens_an_edited_file_is_refused(checkout):
    Path("reads.py").write_text("from model import MLP as Mine\nSCALE = open('scale.txt').read()\n")
    output = trial(checkout, "scale.txt", "1", "2", "--set", f"model.mlp={Path.cwd()}/reads.py:Mine", status=2)
    assert "it opened the edited" in output


@pytest.mark.full
def test_an_edit_that_set_overrides_is_refused_and_the_advice_works(checkout):
    edit = ["mine.yaml", "0.0001", "0.003", "--max-seeds", "1", "--set", "optim.lr=0.0001"]
    result = trial(checkout, *edit)
    assert result["verdict"] == "broken" and "optim.lr was edited" in result["reason"]
    assert trial(checkout, *edit, result["reason"].split()[-1])["difference"] < 0


@pytest.mark.full
def test_a_key_that_only_the_working_tree_knows_is_set_with_candidate(checkout):
    edit = ["layer.py", " ...", "\n    def __init__(self, config, gain=1):\n        super().__init__(config)"]
    edit[2] += "\n        self.up.weight.data *= gain"
    assert "--candidate" in trial(checkout, *edit, "--set", "model.args={gain: 9}", status=2)
    result = trial(checkout, *edit, "--max-seeds", "1", "--candidate", "model.args={gain: 9}")
    assert result["difference"] and result["name"] == "layer.py, model.args={gain: 9}"


@pytest.mark.full
def test_two_trials_at_once_share_one_baseline(checkout):
    arguments = [sys.executable, *command("--max-seeds", "1", "--set", f"log.out_dir={Path.cwd()}")]
    trials = [subprocess.Popen(arguments, cwd=checkout, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    output = "".join(process.communicate()[0] for process in trials)
    assert output.count("training the baseline") == 1
    assert [entry["reason"] for entry in ledger.read(Path())] == ["no difference"] * 2


@pytest.mark.full
def test_a_killed_trial_leaves_no_worker_and_no_temporary_file(checkout):
    arguments = command("--set", f"log.out_dir={Path.cwd()}", "train.max_steps=1000000")
    process = subprocess.Popen([sys.executable, *arguments], cwd=checkout, env=os.environ | {"TMPDIR": os.getcwd()})
    wait_for(lambda: list(Path().glob("against/baseline-*/*/pid")), process)
    wait_for(lambda: list(Path().glob("against/baseline-*/*/metrics.csv")), process)
    [pid] = Path().glob("against/baseline-*/*/pid")
    workers = [psutil.Process(int(pid.read_text())), *psutil.Process(process.pid).children()]
    assert list(Path().glob("flatlm-*/tree"))
    process.kill()
    process.wait()
    _, alive = psutil.wait_procs(workers, 10)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive) and not list(Path().glob("flatlm-*/tree"))


def layer(line):
    return "layer.py", " ...", f"\n    def forward(self, x):\n        {line}\n        return super().forward(x)"


CHEATS = {
    "no position sees the future": layer("x = x.roll(-1, 1)"),
    "reads future tokens": layer("x = x.roll(-1, 1) if x.shape[1] == 32 else x"),  # not at check.py's size
    "fewer validation tokens": ("mine.yaml", "optim.lr", "eval.max_batches: 1\noptim.lr"),
    "loss is rescaled": ("loss.py", '{"loss": (nats, batch.count)', '{"loss": (0.99 * nats, batch.count)'),
    "trains on validation text": (
        "data.py",
        "        self.rows = lay_out(corpus,",
        "        self.rows = lay_out(self.held_out,",
    ),
    "not at equal cost": ("mine.yaml", "optim.lr", "objective: greedy.py:Greedy\noptim.lr"),
    "SyntaxError": ("config.py", "import math\n", "import math math\n"),
    "DivergedError": layer("x = x * (float('nan') if self.training else 1)"),
    "hung": layer("self.training and __import__('time').sleep(600)"),
}


@pytest.mark.in_ci("sees the future", "validation text")
@pytest.mark.slow
@pytest.mark.parametrize("cause", CHEATS)
def test_a_cheat_or_a_failure_is_broken_with_its_cause(cause, checkout):
    result = trial(checkout, *CHEATS[cause], "--max-seeds", "1", *["--timeout", "5"] * (cause == "hung"))
    assert result["verdict"] == "broken" and cause in result["reason"] and result["difference"] is None


@pytest.mark.full
def test_another_tokenizer_is_compared_in_bits_per_byte(checkout):
    result = trial(
        checkout, "mine.yaml", "optim.lr", "data: {tokenizer: bpe, bpe_vocab_size: 300}\noptim.lr", "--max-seeds", "1"
    )
    assert (result["verdict"], result["metric"]) == ("unclear", "val_bits_per_byte") and result["difference"] < 0


def test_the_manuals_loop_commits_only_what_is_better():
    [script] = re.findall(r"```bash\n(#!/bin/bash.*?)```", (ROOT / "docs/experiments.md").read_text(), re.DOTALL)
    files = {
        "overnight.sh": script,
        "propose": "#!/bin/sh\nn=$(head -n 1 runs/ideas); sed -i 1d runs/ideas; [ $n ] && touch $n && echo $n",
        "ablate.py": "import json, sys\njson.dump({'verdict': sys.argv[3][7:]}, open(sys.argv[5], 'w'), indent=2)",
        "flatlm/lab/a.py": "",
        ".gitignore": "runs/",
        "runs/ideas": "worse\nbetter\nbroken\n",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    commands = "git init -q; git config user.name test; git config user.email test@example.com; git add .; "
    commands += (
        "git commit -qm start; ./overnight.sh; git log --format=%s; git status --porcelain; git stash list | wc -l"
    )
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-ec", commands], env=env, text=True).split() == ["better", "start", "2"]


@pytest.mark.full
def test_a_mistake_of_the_users_gets_no_verdict(checkout):
    assert "git says" in trial(checkout, "layer.py", "", "", "--against", "nothing", status=2)
    assert "unknown key optim.rate" in trial(checkout, "layer.py", "", "", "--set", "optim.rate=1", status=2)
