import os
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from helpers import ROOT, jsonl, needs_whole_copy, open_data, rows_of, sentences, shared, warm_python
from hypothesis import given
from hypothesis import strategies as st

from data import Loader, Splitter, stack
from flatlm.common.errors import UserError
from flatlm.dataset import documents
from flatlm.dataset.examples import Example, shuffled
from flatlm.tokenizer import bpe_tokenizer, byte_tokenizer, char_tokenizer


@given(st.integers(1, 700), st.integers(0, 99))
def test_shuffle_is_a_permutation(count, seed):
    order = [shuffled(i, count, seed) for i in range(count)]
    assert sorted(order) == list(range(count))
    assert count < 20 or order != [shuffled(i, count, seed + 1) for i in range(count)]


@given(st.text() | st.just("a<|endoftext|>b"))
def test_characters_and_bytes_agree_with_the_tokenizers_library(text):
    for tokenizer in (byte_tokenizer(), char_tokenizer(set(text), with_end=True)):
        ids = tokenizer.encode(text)
        assert ids == tokenizer.backend.encode(text).ids and tokenizer.decode(ids, special=True) == text
        assert tokenizer.byte_counts(np.array([[0, *ids][:-1]]), np.array([ids], int)).sum() == len(
            text.replace("<|endoftext|>", "").encode()
        )


def test_an_unknown_character_is_an_error():
    with pytest.raises(UserError, match="'z' is not in"):
        char_tokenizer("ab", with_end=False).encode("abz")


@pytest.mark.parametrize("name", [None, "russian.jsonl", "chinese.jsonl"])
def test_a_long_text_in_pieces_gives_the_ids_of_the_whole(name):
    text = Path(shared(name)).read_text(encoding="utf-8") if name else "\n\n".join(sentences(2000))
    tokenizer = bpe_tokenizer([text[:50_000]], 600)
    parts = documents.cut(text, tokenizer)
    ids = np.concatenate(tokenizer.encode_batch(parts)).tolist()
    assert len(parts) > 3 and ids == tokenizer.backend.encode(text).ids and tokenizer.decode(ids) == text


def test_ids_above_uint16_survive():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(70_000)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save("tokenizer.json")
    Path("a.txt").write_text("w69999 w0 w65536")
    data, _ = open_data("data.path=a.txt", "data.tokenizer=.", "data.val_fraction=0")
    assert rows_of(data, 1) == [[69999, 0, 65536]]


def test_each_epoch_has_every_target_once_in_a_new_order():
    texts = sentences(80)
    data, _ = open_data(f"data.path={jsonl('a.jsonl', texts)}", "data.val_fraction=0")
    first, second = rows_of(data, data.rows_per_epoch), rows_of(data, data.rows_per_epoch)
    missing = Counter(i for text in texts for i in [*text.encode(), 256]) - Counter(i for row in first for i in row[1:])
    assert missing.total() == 1 and first != second and sorted(first) == sorted(second)


def test_held_out_documents_and_their_duplicates_are_never_trained_on():
    data, _ = open_data(f"data.path={jsonl('a.jsonl', sentences(200, longest=4) * 2)}", "data.layout=documents")
    [rows] = data.validation.values()
    held_out = {tuple(rows[i].ids) for i in range(len(rows))}
    assert 5 <= len(held_out) <= 20 and not held_out & set(map(tuple, rows_of(data, data.rows_per_epoch)))


def test_chats_that_open_alike_are_split_but_their_duplicates_are_not():
    turns = [["Hi", "Hello.", f"Say {i}.", f"{i}"] for i in range(100, 200)]
    roles = ["user", "assistant"] * 2
    chats = [{"messages": [{"role": r, "content": c} for r, c in zip(roles, t, strict=True)]} for t in turns]
    data, _ = open_data(f"data.path={jsonl('a.jsonl', chats * 2)}", "objective=sft", "data.seq_len=128")
    [rows] = data.validation.values()
    held_out = {tuple(rows[i].ids) for i in range(len(rows))}
    assert (len(rows), data.rows_per_epoch) == (10, 190)
    assert not held_out & set(map(tuple, rows_of(data, 190)))


def test_one_text_has_no_end_token_and_its_last_tenth_is_held_out():
    Path("a.txt").write_text(text := " ".join(sentences(30)), encoding="utf-8")
    data, tokenizer = open_data("data.path=a.txt", "data.tokenizer=char", "data.val_fraction=0.1")
    corpus = data.validation["a"].corpus
    assert tokenizer.size == len(set(text))
    assert tokenizer.decode(corpus.read(corpus.start, corpus.stop)) == text[int(0.9 * len(text)) :]


def test_windows_start_every_stride_and_joined_rows_have_no_end_tokens():
    source = {"path": jsonl("a.jsonl", ["abcdefghij"] * 5), "join": "-"}
    data, _ = open_data(
        "data.layout=windows", "data.stride=8", "data.val_fraction=0", changes={"data.sources": [source]}
    )
    text = b"-".join([b"abcdefghij"] * 5)
    assert sorted(map(bytes, rows_of(data, 4))) == sorted(text[start : start + 33] for start in (0, 8, 16, 24))


def test_id_zero_is_a_target_and_documents_end_at_their_end_token():
    batch = stack([Example(np.array([5, 0, 9, 7, 0])), Example(np.array([9, 3]))], 4, eos=9)
    assert batch.targets.tolist() == [[0, 9, 7, 0], [3, -100, -100, -100]]
    assert (batch.lengths, batch.count) == ((3, 1, 1, 3), 5)


@given(st.integers(1, 20), st.integers(1, 6), st.integers(1, 6))
def test_any_split_covers_the_batch_once_with_as_many_micro_batches_on_each_rank(rows, world, micro):
    examples = [Example(np.array([0, i])) for i in range(rows)]
    splitters = [Splitter(micro, rank, world, width=1) for rank in range(world)]
    shares = [splitter.split(splitter.share(examples), rows) for splitter in splitters]
    assert len(set(map(len, shares))) == 1
    assert sorted(t for share in shares for b in share for t in b.targets.flatten().tolist() if t >= 0) == list(
        range(rows)
    )


def test_the_cache_is_reused_and_notices_an_edit_or_another_tokenizer():
    def first_id(*overrides):
        return rows_of(open_data("data.path=a.txt", "data.val_fraction=0", "data.cache_dir=c", *overrides)[0], 1)[0][0]

    Path("a.txt").write_text("abc")
    assert first_id() == first_id() == ord("a") and len(list(Path("c/corpora").glob("*/"))) == 1
    before = os.stat("a.txt")
    Path("a.txt").write_text("xyz")
    os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (first_id(), first_id("data.tokenizer=char")) == (ord("x"), 0)


@needs_whole_copy
@pytest.mark.slow
def test_two_runs_can_build_one_cache_at_once():
    command = [
        warm_python(),
        ROOT / "data.py",
        "--set",
        f"data.path={jsonl('a.jsonl', sentences(5_000))}",
        "data.cache_dir=c",
    ]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (process.communicate()[0] for process in processes)
    assert first == second and "«".encode() in first and len(list(Path("c/corpora").glob("*/"))) == 1


def test_sources_with_alike_names_are_all_kept():
    for folder in ("en", "ru"):
        Path(folder).mkdir()
        jsonl(f"{folder}/a.jsonl", sentences(40, len(folder) + ord(folder[0])))
    assert len(open_data(changes={"data.sources": ["en/*.jsonl", "ru/*.jsonl"]})[0].feeds) == 2


def test_a_stream_reaches_other_ranks_as_bytes():
    rows = [{"prompt": text, "responses": ["a", "b"], "rewards": [1, 0]} for text in sentences(30, longest=3)]
    source = {"path": jsonl("a.jsonl", rows), "streaming": True}
    sent = []

    def two_steps(rank, world, broadcast):
        data, _ = open_data("objective=grpo", "train.batch_size=4", changes={"data.sources": [source]})
        loader = Loader(data, 1, Splitter(4, rank, world), False, broadcast)
        loader.start()
        steps = [next(loader)[0].examples for _ in range(2)]
        loader.close()
        return [[(e.ids.tolist(), e.flags.tolist(), e.note) for e in step] for step in steps], loader.position

    alone, _ = two_steps(0, 1, None)
    first, position = two_steps(0, 2, lambda payload: sent.append(payload) or payload)
    assert [type(payload) for payload in sent] == [bytes, bytes]
    assert two_steps(1, 2, lambda _: sent.pop(0)) == ([step[1::2] for step in alone], position)
    assert first == [step[::2] for step in alone]


def test_a_document_that_exceeds_its_row_is_refused_dropped_or_cut():
    settings = [
        f"data.path={jsonl('a.jsonl', ['short', 'x' * 40, 'brief'])}",
        "data.val_fraction=0",
        "data.layout=documents",
    ]
    with pytest.raises(UserError, match=r"line 2: 1 of 3 .*data.seq_len=40,"):
        open_data(*settings, "data.too_long=refuse")
    for more, lengths in [("data.too_long=drop", [6, 6]), ("data.too_long=cut", [6, 6, 33])]:
        data, _ = open_data(*settings, more)
        assert sorted(map(len, rows_of(data, data.rows_per_epoch))) == lengths
    assert open_data(*settings, "data.too_long=refuse", "data.seq_len=40")[0].rows_per_epoch == 3


@pytest.mark.parametrize(
    "row, message",
    [
        ({"text": "", "body": "here"}, ".*nothing to train on.*columns: body"),
        ({"body": "here"}, "there is no field text, only: body"),
        ({"text": 7}, "text is 7, not text"),
    ],
)
def test_a_row_is_dropped_only_if_the_config_allows_it(row, message):
    settings = [
        f"data.path={jsonl('a.jsonl', [*sentences(19, longest=3), row])}",
        "data.val_fraction=0",
        "data.layout=documents",
    ]
    for allowance in ([], ["data.max_dropped=0.04"]):
        with pytest.raises(UserError, match=rf"(?s)a.jsonl, line 20: {message}.*data.max_dropped=0.05$"):
            open_data(*settings, *allowance)
    assert open_data(*settings, "data.max_dropped=0.05")[0].rows_per_epoch == 19


USER = {"role": "user", "content": "Anyone there?"}


@pytest.mark.parametrize(
    "objective, columns, idle",
    [
        ("pretrain", ["text"], [{"text": "", "id": "x"}, {"text": " \n"}, {"text": None}, {}, {"id": "x"}]),
        (
            "sft",
            ["question", "answer"],
            [{"question": "Why?", "answer": "", "id": "x"}, {"messages": [USER]}, {"question": "?"}],
        ),
        ("dpo", ["prompt", "chosen", "rejected"], [{"prompt": "?", "chosen": "Z" * 999, "rejected": "Z" * 999}]),
        ("online_grpo", ["question", "answer"], [{"question": "", "answer": "4"}]),
    ],
)
def test_rows_with_nothing_to_learn_are_counted_and_change_nothing(objective, columns, idle):
    def opened(name, rows):
        settings = ["data.tokenizer=char", "data.seq_len=400", "data.too_long=refuse", "data.val_fraction=0.2"]
        data, tokenizer = open_data(f"objective={objective}", f"data.path={jsonl(name, rows)}", *settings)
        [feed], [held_out] = data.feeds.values(), data.validation.values()
        skipped = sum(count for what, count in feed.rows.corpus.metadata["counts"].items() if "skipped" in what)
        return skipped, tokenizer.identity, rows_of(data, 60), [held_out[i].ids.tolist() for i in range(len(held_out))]

    rows = [{name: name + text for name in [*columns, "id"]} for text in sentences(30)]
    assert opened("a.jsonl", [*idle, *rows[:9], *idle, *rows[9:]]) == (2 * len(idle), *opened("b.jsonl", rows)[1:])


def test_an_id_is_harmless_also_where_most_rows_are_empty():
    rows = [{"id": f"row-{n}", "text": "" if n % 4 else text} for n, text in enumerate(sentences(80))]
    data, _ = open_data(f"data.path={jsonl('a.jsonl', rows)}")
    assert data.feeds["a"].rows.corpus.metadata["counts"] == {"empty rows skipped": 60}
    with pytest.raises(UserError, match=r"in these columns: body\."):
        open_data(f"data.path={jsonl('b.jsonl', [row | {'body': '' if row['text'] else 'Here.'} for row in rows])}")


def test_a_row_without_an_answer_is_refused_if_another_column_may_hold_it():
    rows = [{"question": "Q?", "answer": "A.", "solution": ""}] * 9 + [
        {"question": "Q?", "answer": "", "solution": "S"}
    ]
    with pytest.raises(UserError, match="line 10: .*in these columns: solution"):
        open_data("objective=sft", f"data.path={jsonl('a.jsonl', rows)}")
