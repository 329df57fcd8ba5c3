"""However a file was saved, it gives the tokens of the clean one, or an error that says why."""

import bz2
import csv
import functools
import gzip
import io
import json
import lzma
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import SHORT, SMALL, jsonl, open_data, python, rows_of, sentences
from hypothesis import given
from hypothesis import strategies as st

from config import Source
from flatlm.common.errors import UserError
from flatlm.common.textfiles import open_text
from flatlm.sources import readers, records

TEXTS = [*sentences(30), 'a "quoted", two-line;\ntext – €5', "NA", "null", " spaces around "]
ROWS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(delimiter=",", header=("id", "text")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return text.getvalue()


def as_bytes(write):
    sink = pa.BufferOutputStream()
    write(pa.Table.from_pylist(ROWS), sink)
    return sink.getvalue().to_pybytes()


def arrow(new):
    def write(table, sink):
        with new(sink, table.schema) as writer:
            writer.write_table(table)

    return as_bytes(write)


def tokens(path, *overrides, **options):
    data, _ = open_data(f"data.path={path}", "data.val_fraction=0.2", *overrides, **options)
    [held_out] = data.validation.values()
    return rows_of(data, 80), [held_out[i].ids.tolist() for i in range(len(held_out))]


def fields(path, wanted=("text",)):
    rows = readers.read_file(Path(path), Source(text_field="text"), wanted)
    return [record.fields for record in records.whole_records(rows)]


COLUMN = ["text", *(text.replace('"', '""') for text in TEXTS)]
SAVED = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "crlf blank [1].JSONL": LINES.replace("\n", "\r\n\r\n").encode(),
    "utf16.jsonl": LINES.encode("utf-16"),
    "unpacked.jsonl.gz": LINES.encode(),
    "lines.json": LINES.encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "array.jsonl": json.dumps(ROWS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "reversed.jsonl": "\n".join(LINES.split("\n")[::-1]).encode(),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.csv.bz2": bz2.compress(as_csv().encode()),
    "a.jsonl.1": LINES.encode(),
    "a.csv.gz.2": gzip.compress(as_csv().encode()),
    "a.gz": gzip.compress(LINES.encode()),
    "a.jsonl-00000-of-00001": LINES.encode(),
    "utf32.jsonl": LINES.encode("utf-32"),
    "a.csv": as_csv().encode(),
    "a.tsv": as_csv("\t").encode(),
    "excel.CSV": ("Export of 3 May;\n\n" + as_csv(";", ("ID", "Text"))).replace("\n", "\r\n").encode("utf-8-sig"),
    "one column.csv": "".join(f'"{t}"\n' if set(t) & set('";\n') else f"{t}\n" for t in COLUMN).encode(),
    "a.parquet.gz": gzip.compress(as_bytes(pq.write_table)),
    "a.parquet": as_bytes(pq.write_table),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream.arrow": arrow(pa.ipc.new_stream),
}


@pytest.mark.parametrize("name", SAVED)
def test_same_tokens_as_the_clean_file(name):
    Path(name).write_bytes(SAVED[name])
    assert tokens(name) == tokens(jsonl("clean.jsonl", ROWS))


def test_one_column_keeps_its_commas():
    texts = ["Well, that was good", "image, text, sound", "no comma", "a, b"]
    Path("a.csv").write_text("\r\n".join(["text", *texts]))
    assert fields("a.csv") == [{"text": text} for text in texts]


def test_arrows_json_type_is_decoded():
    import datasets

    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    chats = [{"messages": [{"role": "user", "content": "1"}, last]} for last in (call, {"role": "x", "content": "{}"})]
    dataset = datasets.Dataset.from_list(chats, on_mixed_types="use_json")
    assert "Json" in str(dataset.features)
    dataset.to_parquet("a.parquet")
    dataset.save_to_disk("saved")
    assert fields("a.parquet") == fields(next(Path("saved").glob("*.arrow"))) == dataset.to_list() == chats


def test_token_files_give_their_ids():
    Path("a.txt").write_text(text := " ".join(TEXTS), encoding="utf-8")
    ids = np.frombuffer(text.encode(), np.uint8)
    ids.astype(np.uint16).tofile("a.bin")
    np.save("a.npy", ids.astype(np.int64))
    assert tokens("a.bin") == tokens("a.npy") == tokens("a.txt")
    np.save("large.npy", np.arange(300))
    np.save("pickled.npy", np.array([{}], dtype=object))
    ids.astype(np.uint32).tofile("wide.bin")
    for name, message in [("large.npy", "257 ids"), ("pickled.npy", "not an array of token"), ("wide.bin", "uint32")]:
        with pytest.raises(UserError, match=message):
            tokens(name)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": oops}\n', "a.jsonl, line 3"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"},\n{"text": ', "a.json, line 3"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "a.json, line 2"),
        ("a.jsonl", b'{"body": "a", "id": 1}', "no field text, only: body, id"),
        ("a.jsonl", b'{"text": ["a"]}', "line 1: text is"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1.*half of a character"),
        ("a.jsonl", b'{"text": "a", "x": ' + b"[" * 300 + b"]" * 300 + b"}", "200 levels"),
        ("a.json", b'{"x": ' + b"[" * 100_000, "200 levels"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "a.csv, line 3: 3 fields"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "a.csv, line 2"),
        ("a.csv", b"Text\nid,text\n1,a\n2,b,c\n3,d\n", "a.csv, line 4: 3 fields"),
        ("a.csv", b"id,body\n1,a\n", "id,body"),
        (
            "a.csv",
            b"id,body,type\n1,hello there,text\n2,see you,text\n",
            "none of the columns .*\\(text\\).*id,body,type",
        ),
        ("a.txt", b"", "nothing to train on"),
        ("a.txt", bytes(range(256)) * 4, "not a text file"),
        ("a.txt.gz", gzip.compress(b"some text " * 99, mtime=0)[:-9], "cannot read a.txt.gz"),
        ("a.jsonl.xz", lzma.compress(LINES.encode())[:-30], "cannot read a.jsonl.xz"),
        ("a.txt.bz2", bz2.compress(LINES.encode())[:-9], "cannot read a.txt.bz2"),
        ("a.txt", "Сегодня в городе тёплая погода.\n".encode("cp1251") * 9, "a.txt, line 1.*data.encoding"),
        ("a.txt", "un café au lait\n".encode() * 900 + b"it\x92s", "a.txt, line 901: not valid UTF-8"),
        ("a.txt", b"it\x92s " + "un café\n".encode(), "a.txt, line 1: not valid UTF-8"),
        ("a.csv", "text\nplain\nposzedłem\n".encode("cp1250"), "a.csv, line 3.*data.encoding=cp1252"),
        ("a.jsonl", LINES.encode("cp1252"), "a.jsonl, line \\d+: not valid UTF-8"),
        ("a.jsonl", LINES.encode("utf-16-be"), "data.encoding=utf-16-le, or utf-16-be"),
        ("a.txt", LINES.encode(), "starts like JSON.*data.odd_files=allow"),
        ("a.txt", as_csv().encode(), "starts like a table.*data.odd_files=allow"),
        ("a.txt.zst", pa.compress(LINES.encode(), "zstd", asbytes=True)[:-9], "cannot read a.txt.zst"),
        ("a.parquet", b"PAR1 and no more", "cannot read a.parquet"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_bad_files_are_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        tokens(name)


def test_a_huge_field_is_read():
    Path("a.csv").write_text("text\n" + (long := " ".join(map(str, range(50_000)))))
    Path("a.txt").write_text(long)
    assert tokens("a.csv") == tokens("a.txt")


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", '"a"\n"' + "x" * 1001 + '"'),
        ("a.json", '["a",\n"' + "x" * 1001 + '"]'),
        ("a.csv", "text\n" + "x" * 1001),
    ],
    ids=lambda value: value[:7],
)
def test_a_row_past_the_limit_is_refused(name, content, monkeypatch):
    monkeypatch.setattr(readers, "MAX_ROW", 1000)
    Path(name).write_text(content)
    with pytest.raises(UserError, match="line 2: .*1,000 characters"):
        fields(name)


def test_an_unclosed_quote_is_refused_before_the_file_ends(request):
    request.addfinalizer(functools.partial(csv.field_size_limit, csv.field_size_limit(100)))
    Path("a.csv").write_bytes(b'id,text\n1,a\n2,"b\n' + b"3,c\n" * 100_000 + b"\xff")
    with pytest.raises(UserError, match='line 3: .*limit .100.*"quotes"'):
        fields("a.csv")


@given(
    st.text(st.characters(codec="utf-8", min_codepoint=14, exclude_characters="\ufeff")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_utf8_or_a_byte_order_mark_is_read_as_it_was_written(tmp_path_factory, text, encoding):
    path = tmp_path_factory.getbasetemp() / "encoded.txt"
    path.write_bytes(text.encode(encoding))
    with open_text(path, None if encoding == "utf-8" else "cp1251") as file:  # a mark outranks a name
        assert file.read() == text


def test_an_encoding_can_be_named():
    for text, encoding in [("déjà vu", "cp1252"), ("тёплый день", "cp1251"), ("a cat", "utf-16-be")]:
        Path("clean.txt").write_bytes(f"{text} 0123456789".encode())
        Path("a.txt").write_bytes(f"{text} 0123456789".encode(encoding))
        assert tokens("a.txt", f"data.encoding={encoding}") == tokens("clean.txt")
    with pytest.raises(UserError, match="no encoding cp99"):
        tokens("a.txt", "data.encoding=cp99")


@pytest.mark.parametrize("texts", [['"Stop," he said', "b"], ['" opens', "b", 'closes "', "d"], ['"never closed', "b"]])
def test_a_tsv_without_quoting_keeps_its_quotation_marks(texts):
    Path("a.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert [row["text"] for row in fields("a.tsv")] == texts


def test_a_tsvs_quoting_is_told_from_its_start(monkeypatch):
    monkeypatch.setattr(readers, "QUOTING_SAMPLE", 20)
    Path("a.tsv").write_bytes(b'id\ttext\n1\t"Hi" he said\n' + b"2\tmore\n" * 30_000 + b"\xff")
    first = next(readers.read_file(Path("a.tsv"), Source(text_field="text"), ["text"]))
    assert first.fields["text"] == '"Hi" he said'
    Path("b.tsv").write_text('text\n"the start of a long cell\nand its end"\n')
    assert fields("b.tsv") == [{"text": "the start of a long cell\nand its end"}]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    "name, content, lost",
    [
        ("a.json", b'{"text": "a"}\n{"text": oops}\n{"text": "b"}\n', [2]),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\x92"}\n{"text": "b"}\n', [2]),
        ("a.csv", b'id,text\n1,a\n2,"Hi" he said\n3,b\n', [3]),
        ("a.csv", b'id,text\n1,a\n2,"open\n3,swallowed\n4,"c"\n5,b\n', [3, 4, 5]),
    ],
)
def test_a_bad_row_costs_its_own_lines(name, content, lost, streaming):
    Path(name).write_bytes(content)
    rows = list(readers.read_file(Path(name), Source(text_field="text", streaming=streaming), ["text"]))
    assert [row.fields["text"] for row in rows if not row.problem] == ["a", "b"]
    assert [row.where for row in rows if row.problem] == [f"{name}, line {line}" for line in lost]


def test_a_bare_list_of_messages_is_a_chat():
    chats = [[{"role": "user", "content": word}, {"role": "assistant", "content": "Yes."}] for word in "ab"]
    Path("a.json").write_text(json.dumps(chats))
    jsonl("a.jsonl", chats)
    assert fields("a.json", ["messages"]) == fields("a.jsonl", ["messages"]) == [{"messages": c} for c in chats]


def test_rows_under_the_name_of_a_text_are_prose_on_request():
    Path("a.txt").write_text(LINES, encoding="utf-8")
    assert tokens("a.txt", "data.odd_files=allow") == tokens(jsonl("clean.jsonl", [LINES]))


SHAPES = {
    "array": lambda rows: rows,
    "wrapped": lambda rows: {"meta": {"a": [1.5, {}]}, "tags": [{"b": 1}], "none": [], "data": rows, "count": 12345},
}


@given(
    st.lists(st.text(), min_size=1), st.integers(1, 60), st.sampled_from([None, 2]), st.sampled_from([*SHAPES, "run"])
)
def test_json_is_read_the_same_whatever_the_buffer_size(tmp_path_factory, texts, chunk, indent, shape):
    path = tmp_path_factory.getbasetemp() / "buffered.json"
    rows = [{"n": -1.5e3, "text": text, "ok": True, "turns": [{"text": "a"}]} for text in texts]
    values = rows if shape == "run" else [SHAPES[shape](rows)]
    path.write_text("\n".join(json.dumps(value, indent=indent) for value in values))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "CHUNK", chunk)
        assert fields(path) == rows


def test_a_large_wrapper_is_not_held_whole(monkeypatch):
    monkeypatch.setattr(readers, "CHUNK", 10_000)
    Path("a.json").write_text(json.dumps({"version": 1, "data": [{"text": "x" * 1000}] * 4000}, indent=0))
    tracemalloc.start()
    try:
        last = max(readers.read_file(Path("a.json"), Source(), ["text"]), key=lambda row: (len(row.where), row.where))
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    assert last.where == f"a.json, line {4 + 3 * 3999}"


@pytest.mark.slow
def test_training_in_an_ascii_locale_without_datasets_or_wandb():
    jsonl("ru.jsonl", [f"{i} привет, 世界" for i in range(60)])
    for missing in ("datasets", "wandb", "transformers"):
        Path(f"{missing}.py").write_text("raise ImportError")
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONPATH": str(Path.cwd())}
    python("train.py", "--set", *SMALL, *SHORT, "data.path=ru.jsonl", "data.tokenizer=char", env=env)
    assert set("привет世界") & set(Path("runs/tiny/samples.txt").read_text(encoding="utf-8"))
