"""CORE against a plain reference, its bundle and download, and the results that a run keeps and ablate.py lists."""

import errno
import json
import os
import random
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from helpers import ROOT, WORDS, file_server, jsonl, random_model, sentences, small
from hypothesis import given
from hypothesis import strategies as st
from servers import Web

import ablate
import eval as eval_py
from flatlm.common import network
from flatlm.common.errors import RunError, UserError
from flatlm.dataset.examples import TRAINED
from flatlm.evaluation import core
from flatlm.evaluation.core import load_bundle
from flatlm.evaluation.scores import read_scores
from flatlm.hf.wrapper import to_model_config
from flatlm.lab.comparison import Comparison
from flatlm.models.building import new_model
from flatlm.tokenizer import bpe_tokenizer, byte_tokenizer, char_tokenizer
from train import train

KINDS = {"choice": "multiple_choice", "schema": "schema", "cloze": "language_modeling"}


def make_items(kind, count=8):
    rng = random.Random(kind)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    def item():
        options = [f"{word} {words(2)}" for word in rng.sample(["red", "blue", "pink", "gray"], rng.randint(2, 4))]
        if kind == "language_modeling":
            return {"context": words(4) + " ", "continuation": words(1)}
        if kind == "schema":
            return {"context_options": options, "continuation": words(2), "gold": rng.randrange(2)}
        return {"query": words(4), "choices": options, "gold": rng.randrange(2)}

    return [item() for _ in range(count)]


def write_bundle(folder="bundle", kinds=KINDS, count=8):
    (folder := Path(folder)).joinpath("eval_data").mkdir(parents=True)
    entries = []
    for label, kind in kinds.items():
        jsonl(folder / "eval_data" / f"{label}.jsonl", make_items(kind, count))
        entries.append({"label": label, "dataset_uri": f"{label}.jsonl", "num_fewshot": [2], "icl_task_type": kind})
    entries[0]["continuation_delimiter"] = "\nA: "
    (folder / "core.yaml").write_text(yaml.safe_dump({"icl_tasks": entries}))
    rows = "".join(f'{label},"a, b",25\n' for label in kinds)
    (folder / "eval_meta_data.csv").write_text(f"Eval Task,Description,Random baseline\nother,\n{rows}")
    return folder


@torch.no_grad()
def reference(logits_of, encode, kind, delimiter, window):
    """Return each item's option scores by the published rules, with a forward pass for each option."""
    items, found = make_items(kind), []
    random.Random(1337).shuffle(items)

    def texts(item):
        if kind == "multiple_choice":
            return [item["query"] + delimiter + choice for choice in item["choices"]]
        contexts = item.get("context_options") or [item["context"].strip()]
        return [context + delimiter + item["continuation"] for context in contexts]

    for index, item in enumerate(items):
        shots = random.Random(1234 + index).sample(items[:index] + items[index + 1 :], 2)
        before = "".join(texts(shot)[shot.get("gold", 0)] + "\n\n" for shot in shots)
        rows = [encode(before + text) for text in texts(item)]
        if kind == "language_modeling":
            counts = [len(rows[0]) - len(encode(before + item["context"].strip()))]
        elif kind == "schema":
            counts = [next(n for n in range(999) if len({row[-1 - n] for row in rows}) > 1)] * len(rows)
        else:
            common = next(n for n in range(999) if len({row[n] for row in rows}) > 1)
            counts = [len(row) - common for row in rows]
        found.append([])
        for row, count in zip(rows, counts, strict=True):
            ids = torch.tensor(row[-window:])
            logp, wanted = logits_of(ids[None])[0, -count - 1 : -1].log_softmax(-1), ids[-count:]
            values = logp.argmax(-1) == wanted if kind == "language_modeling" else logp[range(count), wanted]
            found[-1].append(float(values.float().mean()))
    return found


@pytest.mark.parametrize(
    ("case", "shares"),
    [("bpe", True), ("short window", True), ("experts", True), pytest.param("theirs", False, marks=pytest.mark.slow)],
)
def test_option_scores_are_those_of_a_pass_for_each_option(case, shares):
    tokenizer = bpe_tokenizer(sentences(50), 300) if case == "bpe" else byte_tokenizer()
    window = 32 if case == "short window" else 160
    switches = {"experts": 4, "dropout": 0.1} if case == "experts" else {}
    logits_of = model = random_model(vocab_size=tokenizer.size, max_positions=window, **switches)
    if case == "theirs":
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
        theirs = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(vocab_size=257, **sizes)).eval()
        model = new_model(to_model_config(theirs.config.to_dict())).eval()
        model.body.load_state_dict(theirs.state_dict())

        def logits_of(ids):
            return theirs(ids).logits

    def encode(text):
        return [tokenizer.eos, *tokenizer.encode(text)]

    scorer = core.Scorer(model, model.config, tokenizer)
    assert scorer.shares_shots == shares
    for task in load_bundle(write_bundle()):
        expected = reference(logits_of, encode, task.kind, task.delimiter, window)
        assert [list(scores) for scores in scorer.option_scores(task, range(8))] == [
            pytest.approx(scores, abs=1e-4) for scores in expected
        ]


def test_the_shots_go_through_the_model_once():
    model, read, task = random_model(max_positions=256), [], load_bundle(write_bundle())[0]
    model.embedding.register_forward_hook(lambda _, inputs, x: read.append(inputs[0].numel()))
    core.score_core(model, model.config, byte_tokenizer(), [task])
    prompts = [[text.encode() for text in core.prompts_of(task, index)] for index in range(8)]
    shots = [len(os.path.commonprefix(texts)) for texts in prompts]
    assert sum(read) <= sum(n + sum(len(text) - n for text in texts) for n, texts in zip(shots, prompts, strict=True))


@given(st.integers(1, 40), st.integers(1, 40), st.integers(2, 20))
def test_each_token_of_a_continuation_is_scored_once_in_any_window(start, count, context):
    parts = list(core.windows(list(range(start + count)), start, context))
    assert sorted(i for part in parts for i in part.ids[part.flags & TRAINED > 0]) == list(range(start, start + count))
    assert all(len(part.ids) <= context for part in parts)


def test_a_character_model_is_right_only_where_it_can_write_the_whole_answer(capsys):
    tokenizer = char_tokenizer(" ab", with_end=False)
    model = random_model(vocab_size=3, tie_embeddings=False, norm="layernorm", bias=True)
    model.norm.weight.data[:], model.norm.bias.data[:] = 0, 1
    model.head.weight.data[:] = torch.tensor([[0.0], [1.0], [0.0]])  # It always writes a.
    items = [core.Item([("b?", answer)], 0) for answer in ("aa", "a" * 50, "ab", "a7", "7")]
    task = core.Task("t", "language_modeling", 0, "", 0.0, items, is_cut=False)
    assert core.score_core(model, model.config, tokenizer, [task])["tasks"]["t"]["accuracy"] == 2 / 5
    assert "lacks 2 characters" in capsys.readouterr().err


def test_the_interval_of_the_mean_covers_the_truth():
    tasks, rng, covered = load_bundle(write_bundle(count=60)), random.Random(0), 0
    for _ in range(100):
        right = {task.label: [rng.random() < 0.55 for _ in task.items] for task in tasks}
        low, high = core.summarized(tasks, right)["centered_mean_interval"]
        covered += low < (0.55 - 0.25) / 0.75 < high
    assert 89 <= covered < 100


@pytest.mark.parametrize(
    ("file", "old", "new", "facts"),
    [
        ("eval_data/choice.jsonl", '"gold": 1', '"gold": 7', r"choice.jsonl, line \d.*gold"),
        ("eval_data/choice.jsonl", '"choices"', '"options"', "choice.jsonl, line 1.*choices"),
        ("eval_data/cloze.jsonl", "}\n", "\n", "cloze.jsonl, line 1"),
        ("core.yaml", "schema.jsonl", "gone.jsonl", "gone.jsonl"),
        ("core.yaml", "language_modeling", "essay", "core.yaml: task 3.*essay"),
        ("core.yaml", "label: schema", "label: cloze", "core.yaml.*cloze"),
        ("core.yaml", "icl_tasks", "tasks", "core.yaml.*icl_tasks"),
        ("eval_meta_data.csv", "cloze,", "close,", "eval_meta_data.csv.*cloze"),
        ("eval_meta_data.csv", ",25", ",100", "eval_meta_data.csv.*choice"),
    ],
)
def test_a_fault_in_a_bundle_is_named(file, old, new, facts):
    path = write_bundle() / file
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    with pytest.raises(UserError, match=facts):
        load_bundle("bundle")


def test_a_bundle_may_be_saved_by_windows_and_a_spreadsheet():
    expected = load_bundle(folder := write_bundle())
    rows = "".join(f"{label};25,0%\n" for label in KINDS)
    (folder / "eval_meta_data.csv").write_text(f"Tasks;\nEVAL TASK;Random Baseline\n{rows}")
    for path in folder.rglob("*.*"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-16", newline="\r\n")
    assert load_bundle(folder) == expected


def test_the_bundle_is_downloaded_once_and_only_whole(monkeypatch):
    monkeypatch.setenv("FLATLM_CACHE", "home/cache")
    monkeypatch.setattr(network, "FIRST_WAIT", 0)
    expected = load_bundle(write_bundle("eval_bundle"))
    with zipfile.ZipFile(shutil.make_archive("good", "zip", base_dir="eval_bundle"), "a") as archive:
        archive.writestr("../../outside.txt", "")
    Path("cut.zip").write_bytes(Path("good.zip").read_bytes()[:500])
    with file_server(Path.cwd()) as server:
        for name, faults in [("gone.zip", []), ("cut.zip", []), ("good.zip", ["drop"] * network.TRIES)]:
            monkeypatch.setattr(core, "URL", f"{server.url}/{name}")
            server.faults += faults
            with pytest.raises(UserError, match=f"{name}.*--core FOLDER"):
                load_bundle()
            assert not [path for path in Path("home/cache").iterdir() if path.is_dir()]
        assert load_bundle() == expected and not list(Path().rglob("outside.txt"))
    assert load_bundle() == expected  # without the server


def run_command(monkeypatch, capsys, module, *arguments):
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", [f"{module.__name__}.py", *map(str, arguments), "--json", "out.json"])
    module.main()
    return "".join(capsys.readouterr()), json.loads(Path("out.json").read_text())


@pytest.mark.slow
def test_only_all_items_of_all_tasks_are_called_core(monkeypatch, capsys):
    train(small(), "a")
    labels = sorted(core.CORE_TASKS)
    write_bundle("whole", dict.fromkeys(labels, "schema"), count=3)
    write_bundle("part", dict.fromkeys(labels[1:], "schema"), count=3)
    for flags in (["part"], ["whole", "--limit", 2]):
        output, scores = run_command(monkeypatch, capsys, eval_py, "runs/a", "--core", *flags)
        assert scores["core"] is None and "CORE" not in output + run_command(monkeypatch, capsys, ablate, "runs/a")[0]
    output, scores = run_command(monkeypatch, capsys, eval_py, "runs/a", "--core", "whole", "--limit", 3)
    accuracies = [task["accuracy"] for task in scores["tasks"].values()]
    assert scores["core"] == pytest.approx((sum(accuracies) / 22 - 0.25) / 0.75)
    assert re.search(rf"CORE +{scores['core']:.4f} \(95%", output)
    assert [entry["scores"]["core"] for entry in read_scores(Path("runs/a"))] == [None, None, scores["core"]]
    assert f"CORE {scores['core']:.4f}" in run_command(monkeypatch, capsys, ablate, "runs/a")[0]


@pytest.mark.slow
def test_scores_are_kept_with_their_checkpoint_and_command_but_no_secret(monkeypatch, capsys):
    train(small("checkpoint.milestones=[2]"), "a")
    _, first = run_command(monkeypatch, capsys, eval_py, "runs/a/checkpoint-0000002", "--limit", 2)
    with Path("runs/a/scores.jsonl").open("a") as file:
        file.write('{"kind": "sco')  # as a kill leaves it
    with file_server(Path.cwd(), Web) as server:
        url = f"{server.url.replace('//', '//me:secret@')}/{jsonl('a.jsonl', sentences(9))}?key=secret"
        run_command(monkeypatch, capsys, eval_py, "runs/a", "--data", url)
    run_command(monkeypatch, capsys, eval_py, "runs/a/checkpoint-0000002", "runs/a", "--average", "--limit", 2)
    one, two = read_scores(Path("runs/a"))
    assert (one["checkpoint"], one["step"], one["scores"]) == ("checkpoint-0000002", 2, first)
    assert (two["checkpoint"], two["step"]) == ("checkpoint-best", 6) and "eval.py runs/a --data" in two["command"]
    assert "secret" not in Path("runs/a/scores.jsonl").read_text()

    def read_only(*_, **__):  # Permissions would not stop a test that runs as root.
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("filelock.FileLock.acquire", read_only)
    output, scores = run_command(monkeypatch, capsys, eval_py, "runs/a", "--core", write_bundle())
    assert "not saved" in output and len(scores["tasks"]) == 3


@pytest.mark.slow
def test_any_runs_are_listed_with_their_parents_and_only_comparable_ones_are_ranked(monkeypatch, capsys):
    monkeypatch.setattr(Comparison, "plot_curves", lambda *_: None)
    text = f"data.path={jsonl('a.jsonl', sentences(200))}"
    train(small(text, "optim.lr=0.01", "checkpoint.milestones=[2]"), "base")
    train(small(text, "optim.lr=1e-6"), "slow")
    train(small(text, "model.init_from=runs/base/checkpoint-0000002", "train.stop_after_step=2"), "tuned")
    train(small(text, "model.init_from=runs/base/checkpoint-0000002"), "tuned", resume=True)
    train(small(text, "train.stop_after_step=4"), "branch", branch="runs/base/checkpoint-0000002")
    with pytest.raises(RunError):
        train(small(text, "model.init_std=1e30"), "diverged")
    jsonl("a.jsonl", sentences(200, seed=1))
    train(small(text), "other-text")
    for name, lost in {"crashed": ["summary.json"], "new": ["summary.json", "metrics.csv"], "edited": []}.items():
        shutil.copytree("runs/base", f"runs/{name}", ignore=shutil.ignore_patterns(*lost))
    shutil.copytree("runs/base", "runs/lengthened")
    Path("runs/lengthened/summary.json").write_text('{"status": "finished", "steps": 3}')  # of its first launch
    Path("runs/edited/config.yaml").write_text("no_such_key: 1")
    shutil.copytree(ROOT / "tests/released/format-1/dpo", "runs/old")
    Path("runs/sweep/runs").mkdir(parents=True)
    Path("runs/notes.txt").touch()
    _, scores = run_command(monkeypatch, capsys, eval_py, "runs/other-text", "--limit", 2)

    output, result = run_command(monkeypatch, capsys, ablate, *sorted(Path("runs").iterdir()))
    rows = {Path(row["run"]).name: row for row in result["runs"]}
    assert {name: row["status"] for name, row in rows.items() if row["status"] != "finished"} == {
        **dict.fromkeys(["branch", "crashed", "lengthened", "old"], "unfinished"),
        **{"diverged": "diverged", "edited": "unreadable", "new": "no step logged"},
    }
    ranked = sorted((row["val_loss"], row["rank"], name) for name, row in rows.items() if "rank" in row)
    assert [rank for _, rank, _ in ranked] == ["1 of 3", "2 of 3", "3 of 3"] and ranked[-1][2] == "slow"
    assert rows["tuned"]["parent"] == rows["branch"]["parent"] == "base/checkpoint-0000002 (step 2)"
    assert re.search(rf"other-text .* loss {scores['loss']:.4f}", output)
    assert re.search("runs/notes.txt, runs/sweep", output) and not result["comparisons"]
    with pytest.raises(UserError, match="runs/typo"):
        run_command(monkeypatch, capsys, ablate, "runs/base", "runs/typo")
