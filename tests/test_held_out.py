"""Validation and test text never reach training, wherever a copy of it lies."""

import random
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import jsonl, open_data, rows_of, sentences
from hypothesis import given
from hypothesis import strategies as st

from flatlm.common.errors import UserError
from flatlm.dataset import held_out, token_cache, vocabulary
from flatlm.dataset.stats import Tally
from flatlm.dataset.token_cache import Piece
from flatlm.tokenizer import char_tokenizer

TEXTS = sentences(120, longest=4)
WORDS = char_tokenizer(map(chr, range(1000, 2000)), with_end=False)  # of which none ends a line
BY_DOCUMENT = ["data.layout=documents", "data.seq_len=99"]


def text_of(ids):
    return bytes(int(i) for i in ids if i < 256).decode(errors="ignore")


def documents(rows_by_source):
    return {text_of(rows[i].ids).strip() for rows in rows_by_source.values() for i in range(len(rows))}


def trained(data):
    rows = rows_of(data, 3 * (data.rows_per_epoch or len(TEXTS)))
    data.close()
    return {text_of(row).strip() for row in rows}


def whole_text(rows):
    return text_of(rows.corpus.read(rows.corpus.start, rows.corpus.stop))


@pytest.mark.parametrize("streaming", [False, True])
def test_a_validation_file_leaves_the_training_source_even_if_it_is_spaced_otherwise(streaming):
    validation = [f" {text.replace(' ', '  ')}\n" for text in TEXTS[::4]]
    source = {"path": jsonl("a.jsonl", TEXTS), "streaming": streaming}
    settings = {"data.sources": [source], "data.val_path": jsonl("b.jsonl", validation)}
    assert trained(open_data(*BY_DOCUMENT, changes=settings)[0]) == {*TEXTS} - {*TEXTS[::4]}
    assert trained(open_data(*BY_DOCUMENT, "data.decontaminate=false", changes=settings)[0]) == {*TEXTS}


@pytest.mark.parametrize("streaming", [False, True])
def test_what_one_source_holds_out_is_not_trained_through_another(streaming):
    subset = {"path": jsonl("good.jsonl", [f"{text} " for text in TEXTS[:80]]), "streaming": streaming}
    settings = {"data.sources": [{"path": jsonl("all.jsonl", TEXTS)}, subset], "data.val_fraction": 0.2}
    data, _ = open_data(*BY_DOCUMENT, changes=settings)
    assert trained(data) == {*TEXTS} - documents(data.validation)


@pytest.mark.parametrize("copy", ["a.jsonl", "b.jsonl"])
def test_validating_on_all_the_training_text_is_refused(copy):
    jsonl("b.jsonl", TEXTS[::-1])
    with pytest.raises(UserError, match="nothing of a is left to train on"):
        open_data(f"data.path={jsonl('a.jsonl', TEXTS)}", f"data.val_path={copy}")


def test_a_chat_is_a_copy_in_any_format():
    rows = [{"instruction": text, "output": "Yes."} for text in TEXTS[:20]]
    chats = [[{"from": "human", "value": text}, {"from": "gpt", "value": "Yes. "}] for text in TEXTS[:5]]
    paths = [
        f"data.path={jsonl('a.jsonl', rows)}",
        f"data.val_path={jsonl('b.jsonl', [{'conversations': c} for c in chats])}",
    ]
    data, _ = open_data("objective=sft", "data.seq_len=99", *paths)
    assert {text.splitlines()[1] for text in trained(data)} == {*TEXTS[5:20]}


@pytest.mark.parametrize("lines", [20, 400])
def test_a_text_that_holds_itself_twice_loses_its_held_out_end_from_the_first_copy(lines):
    once = sentences(lines)
    Path("a.txt").write_text("\n".join(once * 2), encoding="utf-8")
    data, _ = open_data("data.path=a.txt", "data.val_fraction=0.1")
    training, validation = whole_text(data.feeds["a"].rows), whole_text(data.validation["a"])
    assert validation.count("\n") > 1 and not [line for line in validation.splitlines()[1:] if line in training]
    assert len(training) > 0.6 * len("\n".join(once * 2))


def test_a_validation_text_is_cut_out_of_the_document_that_holds_it_and_of_no_other():
    lines = sentences(300)
    others = sentences(6, seed=1)
    Path("b.txt").write_text("\n".join(lines[100:200]), encoding="utf-8")
    path = jsonl("a.jsonl", [*others[:3], "\n".join(lines), *others[3:]])
    training = whole_text(open_data(f"data.path={path}", "data.val_path=b.txt")[0].feeds["a"].rows)
    assert not [line for line in lines[100:200] if f"\n{line}" in training]
    assert all(line in training for line in lines[:85] + lines[215:] + others)


@pytest.mark.parametrize("name", ["b.txt", "b.jsonl"])
def test_lines_that_were_sampled_from_a_text_leave_it(name, monkeypatch):
    monkeypatch.setattr(held_out, "CHUNK", 512)
    sample = random.Random(0).sample(TEXTS[:-1], 30) + TEXTS[-1:]
    Path("a.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    jsonl("b.jsonl", sample)
    Path("b.txt").write_text("\n".join(sample), encoding="utf-8")
    training = whole_text(open_data("data.path=a.txt", f"data.val_path={name}")[0].feeds["a"].rows)
    assert training.splitlines() == [text for text in TEXTS if text not in sample]


def test_lines_that_two_texts_merely_share_stay():
    Path("a.txt").write_text(text := "\nHAMLET:\n".join(TEXTS[:80]), encoding="utf-8")
    Path("b.txt").write_text("\nHAMLET:\n".join(TEXTS[80:]), encoding="utf-8")
    assert whole_text(open_data("data.path=a.txt", "data.val_path=b.txt")[0].feeds["a"].rows) == text


def corpus_of(documents, folder):
    keys = [random.Random(str(ids)).randbytes(8) for ids in documents]
    pieces = [Piece(np.array(ids), len(ids), key, key) for ids, key in zip(documents, keys, strict=True)]
    folder.mkdir(exist_ok=True)
    token_cache.write_corpus(folder, pieces, 2**16, Tally().metadata)
    return token_cache.open_corpus(folder)


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(2, 200)), min_size=1, max_size=9))
def test_any_long_overlap_goes_and_all_that_is_far_from_one_stays(tmp_path_factory, stretches):
    """Each token is its own place in one long text, of which 200 to 264 are held out."""
    folder = tmp_path_factory.mktemp("corpora")
    documents = [[*range(start, start + length)] for start, length in stretches]
    held = held_out.HeldOut(WORDS, [], [corpus_of([[*range(200, 264)]], folder / "held")])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(held_out, "index_chunks", lambda corpus, whole=held_out.index_chunks: rechunked(whole(corpus)))
        kept = [held.removed_from(corpus_of(documents, folder / "all"), cache) for cache in (None, folder)]
    in_memory, on_disk = ([corpus.document(i).tolist() for i in corpus.documents()] for corpus in kept)
    assert in_memory == on_disk
    assert not [ids for ids in in_memory for block in (200, 232) if {block, block + 31} <= {*ids}]
    far = Counter(i for ids in documents for i in ids if not 200 - 33 <= i < 264 + 33)
    assert not far - Counter(i for ids in in_memory for i in ids)


def rechunked(chunks):
    for chunk in chunks:
        for start in range(0, len(chunk["keys"]), 2):
            yield {name: column[start : start + 2] for name, column in chunk.items()}


def test_memory_follows_the_held_out_text_and_not_the_corpus(tmp_path, monkeypatch):
    def peak(count):
        tokens = np.random.default_rng(0).integers(999, size=(count, 40)).tolist()
        corpus = corpus_of(tokens, tmp_path / f"all{count}")
        held = held_out.HeldOut(WORDS, [], [corpus_of(tokens[:20], tmp_path / f"held{count}")])
        held_out.powers.cache_clear()
        tracemalloc.start()
        kept = held.removed_from(corpus, tmp_path)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(kept.documents()) == count - 20
        return most

    monkeypatch.setattr(held_out, "CHUNK", 512)
    peak(100)
    assert peak(10_000) < 1.2 * peak(1000)
    held_out.powers.cache_clear()


@pytest.mark.parametrize("kind", ["fraction", "file", "stream", "one text", "beyond the sample"])
def test_bpe_learns_nothing_from_held_out_text(kind, monkeypatch):
    """Each document repeats a word of its own, so that any that BPE reads becomes a token."""
    words = ["".join(random.Random(i).choices("abcdefghijklmnopqrstuvwxyz", k=8)) for i in range(60)]
    texts = [f" {word}" * 5 for word in words]
    source = {"name": "a", "path": jsonl("a.jsonl", texts), "streaming": kind == "stream"}
    settings = {"data.sources": [source | {"join": ""} if kind == "one text" else source], "data.block_rows": 20}
    settings |= {"data.val_path": jsonl("b.jsonl", texts[:9])} if kind == "file" else {"data.val_fraction": 0.15}
    if kind == "beyond the sample":
        monkeypatch.setattr(vocabulary, "BPE_BYTES", 45 * 45)
    data, tokenizer = open_data("data.tokenizer=bpe", "data.test_fraction=0.1", changes=settings)
    held = [rows.corpus for rows in (*data.validation.values(), *data.test.values())]
    held_text = "".join(tokenizer.decode(corpus.read(corpus.start, corpus.stop)) for corpus in held)
    learned = [word for word in words if len(tokenizer.encode(f" {word}")) == 1]
    assert len(learned) > 20 and sum(word in held_text for word in words) > 3
    assert not [word for word in learned if word in held_text]


@pytest.mark.parametrize("join", [None, " "])
def test_bpe_stops_reading_at_its_limit(join, monkeypatch):
    monkeypatch.setattr(vocabulary, "BPE_BYTES", 2000)
    monkeypatch.setattr(vocabulary, "BPE_DOCUMENTS", 20)
    monkeypatch.setattr("flatlm.dataset.documents.PIECE", 500)
    texts = [f"This is document number {n} of many." for n in range(5000)]
    source = {"path": jsonl("a.jsonl", texts), "join": join}
    config = open_data(changes={"data.sources": [source]})[0].config
    records = vocabulary.records_of(vocabulary.sources.training_sources(config.data)[0], config)
    monkeypatch.setattr(vocabulary, "records_of", lambda *_: records)
    assert 1500 < sum(map(len, vocabulary.bpe_texts(config))) < 2000
    assert len(list(records)) > 4500


@pytest.mark.parametrize("streaming", [False, True])
def test_the_test_part_is_neither_trained_nor_validated_and_does_not_move(streaming):
    tests = []
    for fraction in (0, 0.1, 0.3):
        settings = {"data.sources": [{"path": jsonl("a.jsonl", TEXTS), "streaming": streaming}]}
        data, _ = open_data(*BY_DOCUMENT, "data.test_fraction=0.1", f"data.val_fraction={fraction}", changes=settings)
        parts = trained(data), documents(data.validation), documents(data.test)
        assert sorted(text for part in parts for text in part) == sorted(TEXTS)
        assert abs(len(parts[1]) - fraction * len(TEXTS)) < 5
        tests.append(parts[2])
    assert tests[0] == tests[1] == tests[2] and 8 <= len(tests[0]) <= 16


def test_a_test_file_leaves_training_and_validation():
    paths = {"path": TEXTS, "val_path": TEXTS[:20], "test_path": TEXTS[10:30]}
    data, _ = open_data(*BY_DOCUMENT, *(f"data.{key}={jsonl(f'{i}.jsonl', paths[key])}" for i, key in enumerate(paths)))
    assert (trained(data), documents(data.validation)) == ({*TEXTS[30:]}, {*TEXTS[:10]})
    assert documents(data.test) == {*TEXTS[10:30]}
