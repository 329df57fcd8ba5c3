"""Data that is ambiguous is refused once: with any fix that the message offers, the launch goes through."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import sentences, small

from flatlm.common.errors import UserError
from train import train

TEXTS = sentences(40, longest=6)
PROSE = "\n".join(TEXTS)
SETTING = re.compile(r"--set ('[^']*'|\S+)|\b(data\.[\w.]+=[\w.-]*\w)")
QA = [{"question": text, "answer": "Yes."} for text in TEXTS]
SFT = ["objective=sft", "data.seq_len=96", "data.too_long=refuse"]


def lines(rows):
    return "".join(json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows)


ROWS = lines(TEXTS)
REPOSITORY = {"a.py": PROSE, "Makefile": "all:", "package.json": '{"name": "a"}', "lib/a.so": bytes(99)}
REPOSITORY |= {"a.ipynb": '{"cells": []}', "requirements-dev.txt": "ruff", "examples/sample.jsonl": ROWS}
SPLITS = {"train.jsonl": ROWS, "test.jsonl": lines(sentences(9, 1)), "more.jsonl": lines(sentences(9, 2))}
LONG = [{"question": "Q" * length, "answer": "A."} for length in (120, 150)]

# The files of the folder d, the settings of the launch, and the keys of the fixes that its refusal must offer.
CASES = {
    "documents and rows": (REPOSITORY, [], ["data.path"] * 2),
    "the same in a mixture": (REPOSITORY, ["data.sources=[{path: d, name: code}]"], ["data.sources.code.path"] * 2),
    "the same for validation": (
        REPOSITORY | {".a.txt": "Other words."},
        ["data.path=d/.a.txt", "data.val_path=d"],
        ["data.val_path"] * 2,
    ),
    "documents and token ids": ({"a.txt": PROSE, "a.bin": np.arange(250, dtype="u2").tobytes()}, [], ["data.path"] * 2),
    "rows of no split": (SPLITS, [], ["data.folder_split"] * 2),
    "documents of no split": (
        {"train.txt": PROSE, "test.txt": "Other.", "a.py": "a = 1"},
        [],
        ["data.folder_split"] * 2,
    ),
    "no training split": ({"val.jsonl": ROWS, "test.jsonl": SPLITS["more.jsonl"]}, [], ["data.folder_split"] * 2),
    "an unknown split": (SPLITS, ["data.sources=[{path: d, split: x}]"], ["data.sources.d.split"] * 2),
    "a PDF": ({"a.txt": PROSE, "b.pdf": "%PDF-1.7"}, [], ["data.odd_files"]),
    "rows named as text": ({"a.txt": ROWS}, [], ["data.odd_files"]),
    "a streamed document": (
        {"a.jsonl": ROWS, "b.txt": PROSE},
        ["data.sources=[{path: d/b.txt, streaming: true}]"],
        ["data.sources.b.streaming"],
    ),
    "another field": ({"a.jsonl": lines({"id": 1, "body": text} for text in TEXTS)}, [], ["data.text_field"]),
    "no header": ({"a.csv": "".join(f"1,{text}\n" for text in TEXTS)}, [], ["data.sources.d.header"]),
    "another encoding": ({"a.txt": PROSE.encode("cp1252")}, [], ["data.encoding"]),
    "wide token ids": ({"a.bin": np.arange(250, dtype="u4").tobytes()}, [], ["data.sources.d.dtype"]),
    "text in another column": ({"a.jsonl": lines([*TEXTS, {"text": "", "body": "Here."}])}, [], ["data.max_dropped"]),
    "more broken rows for validation": (
        {"train.jsonl": ROWS + "{", "val.jsonl": '"One."\n"Two."\n{'},
        [],
        ["data.max_dropped"],
    ),
    "a source's own limit": (
        {"a.jsonl": ROWS + "{"},
        ["data.sources=[{path: d, max_dropped: 0}]"],
        ["data.sources.d.max_dropped"],
    ),
    "longer rows for validation": (
        {"train.jsonl": lines([*QA, LONG[0]]), "val.jsonl": lines([{"question": "Why?", "answer": "So."}, LONG[1]])},
        SFT,
        ["data.seq_len", "data.too_long", "data.too_long"],
    ),
    "labels that are classes": (
        {"a.jsonl": lines({"q": text, "answer": "A.", "label": i % 3} for i, text in enumerate(TEXTS))},
        [*SFT, "data.columns={question: q}"],
        ["data.columns"],
    ),
    "a mapped column that loses": (
        {"a.jsonl": lines({"prompt": text, "completion": "A.", "q": f"{text}?"} for text in TEXTS)},
        [*SFT, "data.columns={question: q}"],
        ["data.columns"],
    ),
    "a template that omits": (
        {
            "a.jsonl": lines(row | {"system": "Be brief."} for row in QA),
            ".jinja": "{% for m in messages if m.role != 'system' %}{{ m.content }}{{ eos_token }}{% endfor %}",
        },
        [*SFT, "data.chat_template=d/.jinja"],
        ["data.chat_template", "data.allow_omissions"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_fix_that_a_refusal_offers_lets_the_launch_through(case):
    def launch(*fix):
        return train(small("data.path=d", "train.max_steps=1", *settings, *fix))

    files, settings, keys = CASES[case]
    for name, content in files.items():
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(UserError) as refusal:
        launch()
    fixes = [shlex.split(quoted or bare)[0] for quoted, bare in SETTING.findall(str(refusal.value))]
    assert [fix.partition("=")[0] for fix in fixes] == keys, refusal.value
    for fix in fixes:
        assert launch(fix)["status"] == "finished"
