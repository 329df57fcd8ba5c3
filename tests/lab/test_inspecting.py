"""data.py's reports: duplicates, a benchmark's overlap, and the documents of a step."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import column, history, jsonl, open_data, python, sentences, small
from hypothesis import given
from hypothesis import strategies as st

import data as data_module
from config_io import load_config
from flatlm.common.errors import UserError
from flatlm.lab import overlap
from flatlm.lab.data_report import rows_of_step, step_documents, survey
from flatlm.lab.variants import parse_axis
from train import train


def words(count, seed):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghé", k=rng.randint(3, 7))) for _ in range(count))


def test_the_table_has_the_share_of_duplicates_and_the_commonest(capsys):
    texts = [*sentences(14), *["Sign in"] * 4, "Sign  in ", "0 " + sentences(1)[0][2:]]
    survey(small(f"data.path={jsonl('a.jsonl', texts)}", "data.val_fraction=0"), None)
    said = capsys.readouterr().out
    assert " 25.0%" in said and re.search(r"5 times +a.jsonl, line 1[5-9] +'Sign +in ?'\n +2 times", said)


@given(st.text("ab é,日\n", max_size=40), st.text("ab é,日\n", max_size=40), st.integers(1, 4))
def test_two_runs_of_words_have_one_hash_if_they_have_the_same_letters(first, second, n):
    letters, hashes = [], []
    for text in (first, second):
        found = re.findall("[abé]+|日", text)
        letters += ["".join(found[i : i + n]) for i in range(len(found) - n + 1)]
        hashes += overlap.Words(text).ngrams(n).tolist()
    assert len({*letters}) == len({*hashes}) == len({*zip(letters, hashes, strict=True)})


@pytest.mark.parametrize("name", ["b.jsonl", "b.txt"])
def test_every_planted_item_is_found_where_it_is_and_no_other(name, monkeypatch):
    items = [
        words(20, 1),
        words(20, 2),
        words(30, 3),
        words(9, 4),
        "今天天气很好我们一起去公园散步吧",
        words(20, 5),
        words(20, 6),
    ]
    texts = [words(60, 100 + seed) for seed in range(40)]
    texts[3] += f" {items[0].upper()}"
    texts[9] = items[1].replace(" ", ",\n  ") + f" {texts[9]}"
    texts[20] += " " + " ".join(items[2].split()[5:18])
    texts[21] += f" {items[3]}?"
    texts[22] += f"。{items[4]}。"
    texts[30] += " " + " ".join(items[5].split()[:12])  # one word short, and the next is in another document
    texts[31] = " ".join(items[5].split()[12:])
    if name == "b.txt":
        Path(name).write_text("\n".join(items), encoding="utf-8")
    else:
        jsonl(name, [{"question": item, "answer": "" if i < 3 else "A"} for i, item in enumerate(items)])
    monkeypatch.setattr(overlap, "BATCH", 2000)
    found, count = overlap.find_overlap(name, small(f"data.path={jsonl('a.jsonl', texts)}"))
    assert count == 7 and [share for _, share, _ in found[:3]] == [1, 1, 1 / 18]
    assert [(item.where, document) for item, _, document in found] == [
        (f"{name}, line {item}", f"a.jsonl, line {line}") for item, line in enumerate([4, 10, 21, 22, 23], 1)
    ]


SHARED = words(30, 99)
ITEM_FORMS = {
    "system message": lambda i, text: {
        "messages": [{"role": "system", "content": words(30, 90 + i % 3)}, {"role": "user", "content": text}]
    },
    "system column": lambda i, text: {"System": words(30, 90 + i % 3), "question": text},
    "short instruction": lambda _, text: {"task": " ".join(SHARED.split()[:9]), "problem": text},
    "template": lambda _, text: {"problem": f"{SHARED} {text} {SHARED}"},
    "column named from": lambda _, text: {"from": text, "to": "fr"},
}


@pytest.mark.parametrize("form", ITEM_FORMS)
def test_what_items_share_is_no_overlap(form):
    items = [f"what {words(15, seed)}" for seed in range(10)]
    texts = [f"{words(30, 90 + i)} {SHARED} what {words(15, 50 + i)}" for i in range(3)] + [items[6]]
    benchmark = jsonl("b.jsonl", [ITEM_FORMS[form](i, item) for i, item in enumerate(items)])
    found, count = overlap.find_overlap(benchmark, small(f"data.path={jsonl('a.jsonl', texts)}"))
    assert ([item.where for item, _, _ in found], count) == (["b.jsonl, line 7"], 10)


def test_each_task_of_a_benchmark_may_have_an_instruction_of_its_own():
    instructions, items = [words(20, 70), words(20, 71)], [words(15, seed) for seed in range(10)]
    benchmark = jsonl("b.jsonl", [f"{instructions[i % 2]} {item}" for i, item in enumerate(items)])
    found, _ = overlap.find_overlap(benchmark, small(f"data.path={jsonl('a.jsonl', [*instructions, items[6]])}"))
    assert [item.where for item, _, _ in found] == ["b.jsonl, line 7"]


def test_a_comma_inside_a_urls_query_starts_no_variant():
    values = ["http://a/b?columns=c,d&token=T", "http://e/f?g=1&token=U", "h.jsonl"]
    assert parse_axis(f"data.path={','.join(values)}") == [f"data.path={value}" for value in values]


@pytest.mark.parametrize("name", ["b.csv", "b.tsv", "b.json"])
def test_an_item_is_found_under_any_column_names(name):
    items, mark = [words(15, seed) for seed in range(3)], "," if name == "b.csv" else "\t"
    rows = "".join(f"{i}{mark}{item}\n" for i, item in enumerate(items))
    wrapped = json.dumps({"name": "b", "examples": [{"Aufgabe": item} for item in items]})
    Path(name).write_text(wrapped if name == "b.json" else "Nr,Aufgabe\n" * (name == "b.csv") + rows, encoding="utf-8")
    found, count = overlap.find_overlap(name, small(f"data.path={jsonl('a.jsonl', items[1:2])}"))
    assert ([item.start for item, _, _ in found], count) == ([items[1][:50]], 3)


@pytest.mark.parametrize("letters", ["กขคงจชาิี่", "ກຂຄງຈາິ", "កខគងចាិ", "ကခဂငစာိ", "日本語のテキスト", "абвгд ", "कखगाि "])
def test_an_item_is_found_inside_a_longer_text_in_any_script(letters):
    rng = random.Random(0)
    long, short, absent, around = ("".join(rng.choices(letters, k=count)).strip() for count in (120, 36, 120, 20))
    gap = " " * (" " in letters)
    texts = [gap.join([around, long, around, short, around, absent[:12]])]
    found, _ = overlap.find_overlap(
        jsonl("b.jsonl", [long, short, absent]), small(f"data.path={jsonl('a.jsonl', texts)}")
    )
    assert [(item.start, share) for item, share, _ in found] == [(long[:50], 1), (short, 1)]


def test_an_item_is_found_across_the_batches_of_one_long_text(monkeypatch):
    text = words(9000, 0).split()
    Path("a.txt").write_text(" ".join(text), encoding="utf-8")
    items = [" ".join(text[start : start + 13]) for start in range(2600, 2800)]
    monkeypatch.setattr(overlap, "BATCH", 10_000)
    assert len(overlap.find_overlap(jsonl("b.jsonl", items), small("data.path=a.txt"))[0]) == len(items)


def test_a_document_that_is_a_file_is_located_by_its_line():
    lines = [f"line {number:03}" for number in range(1, 300)]
    Path("a.txt").write_text("\n".join(lines))
    for _, where, tokens, start, loss in step_documents(small("data.path=a.txt"), 3):
        next_line = int(re.search(r"\nline (\d+)", start)[1])
        assert (where, tokens, loss) == (f"a.txt, line {next_line - 1}", 33, None)


@pytest.mark.parametrize("streaming", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_step_of_a_mixture_and_of_its_branch_is_drawn_again(streaming, monkeypatch):
    def recorded(loader):
        batches = original(loader)
        seen.append([example.ids.tolist() for batch in batches for example in batch.examples])
        return batches

    def drawn(run, step):
        data, picks = rows_of_step(load_config(f"runs/{run}/config.yaml"), step)
        data.close()
        return [rows[number].ids.tolist() for rows, number in picks]

    seen, original = [], data_module.Loader.__next__
    monkeypatch.setattr(data_module.Loader, "__next__", recorded)
    sources = [
        {"path": jsonl("a.jsonl", sentences(40)), "streaming": streaming},
        {"path": jsonl("b.jsonl", sentences(40, 1))},
    ]
    train(small("checkpoint.milestones=[2]", changes={"data.sources": sources}), "parent")
    sources[1]["weight"] = 3
    train(small(changes={"data.sources": sources}), "branch", branch="runs/parent/checkpoint-0000002")
    assert [drawn("parent", step) for step in (1, 2, 3, 6)] == [seen[step - 1] for step in (1, 2, 3, 6)]
    assert [drawn("branch", step) for step in (3, 6)] == [seen[6], seen[9]] != [seen[2], seen[5]]
    with pytest.raises(UserError, match="--config .*parent/config.yaml --step 2"):
        drawn("branch", 2)


@pytest.mark.in_ci("pretrain")
@pytest.mark.slow
@pytest.mark.parametrize("objective", ["pretrain", "sft"])
def test_from_a_spike_to_its_document_and_a_run_without_it(objective):
    texts = [f"{number} the cat sat" for number in range(100, 220)]
    texts[77] = "ZQXJKVWZQXJKVWZQ"
    rows = [{"text": text} if objective == "pretrain" else {"prompt": "say", "completion": text} for text in texts]
    settings = [f"objective={objective}", f"data.path={jsonl('a.jsonl', rows)}", "data.val_fraction=0"]
    settings += ["data.layout=documents"] * (objective == "pretrain")
    settings += ["train.max_steps=30", "optim.lr=0.01"]
    for seed in range(99):  # one with which the odd document comes after the others have been learned
        data, _ = open_data(*settings, f"seed={seed}")
        step = next(step for step in range(1, 31) for rows, i in data.take(4) if ord("Z") in rows[i].ids)
        if 20 < step < 30:
            break
    train(small(*settings, f"seed={seed}", f"checkpoint.milestones=[{step - 1}]"), "spiky")
    losses = column("runs/spiky", "loss")
    assert losses[step - 1] == max(losses[15:])

    before = f"runs/spiky/checkpoint-{step - 1:07}"
    report = python("data.py", "--config", "runs/spiky/config.yaml", "--step", step, "--checkpoint", before)
    assert re.search(r"where *\n[\d.]+ +\d+ +a +a.jsonl, line 78 +'(say)?ZQXJ", report)
    documents = step_documents(load_config("runs/spiky/config.yaml"), step, before)
    targets = [len(texts[int(document.where.split()[-1]) - 1]) + (objective == "sft") for document in documents]
    assert np.average([document.loss for document in documents], weights=targets) == pytest.approx(
        losses[step - 1], 1e-4
    )

    train(load_config(None, [f"data.skip_steps=[{step}]"], branch=before), "mended", branch=before)
    mended = {row["step"]: row for row in history("runs/mended")}
    spiky = {row["step"]: row for row in history("runs/spiky")}
    assert max(row.get("loss", 0) for row in mended.values()) < losses[step - 1] and "loss" not in mended[step]
    assert [mended[30][name] for name in ("lr", "epoch")] == [spiky[30][name] for name in ("lr", "epoch")]
