"""URLs and streams, against a server on loopback that drops connections, stalls and answers 429."""

import csv
import gzip
import io
import json
import lzma
import os
import re
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    IS_WHOLE,
    ROOT,
    SHORT,
    SMALL,
    assert_same_run,
    column,
    file_server,
    jsonl,
    open_data,
    python,
    rows_of,
    sentences,
    small,
    wait_for,
    warm_python,
)
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from servers import Web, WholeFiles

from config import Source
from flatlm.common import network
from flatlm.common.errors import RunError, UnreachableError, UserError, redact
from flatlm.dataset.mixture import Mixture
from flatlm.dataset.streaming import BlockReader, BlockStart
from flatlm.sources import remote, sources
from flatlm.sources.columnar import read_columnar
from flatlm.training.resume import refuse_changes
from train import train


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(network, "FIRST_WAIT", 0.001)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with file_server(tmp_path_factory.mktemp("site"), Web) as server:
        yield server


@pytest.fixture
def server(site, tmp_path):
    """Serves the test's own folder."""
    site.folder, site.faults, site.sent, site.requests = tmp_path, [], [], []
    remote._silent_since.clear()
    return site


def documents(path, *overrides):
    data, _ = open_data(f"data.path={path}", "data.val_fraction=0", "data.cache_dir=cache", *overrides)
    [feed] = data.feeds.values()
    return len(feed.rows.corpus.documents())


@pytest.mark.parametrize(
    "text, public",
    [
        ("https://me:p@ss@host:8/d.jsonl?token=abc&x=1#k", "https://host:8/d.jsonl"),
        ("['http://a/b?sig=1', 's3://key:secret@c/d'] failed", "['http://a/b', 's3://c/d'] failed"),
        ("exceeded with url: /d.jsonl?token=abc (Caused by", "exceeded with url: /d.jsonl (Caused by"),
        ("path=http://a/b?t=1,2&s=3,http://c/d,http://me:pw@e/f?t=4", "path=http://a/b,http://c/d,http://e/f"),
        ("(https://key:K7/AB+c@a/b?t=1): line 3 of http://a?t=2.", "(https://a/b): line 3 of http://a."),
        ("{'a': 'http://a/b?f=UTF-8''b&Signature=1'}, http://c?f=my rows&s=2 is", "{'a': 'http://a/b'}, http://c is"),
        ("http://a/my rows.jsonl?t=1 is", "http://a/my rows.jsonl is"),
        ("is 'https://me:cut-sho, but", "is 'https:// but"),
        ("https://me:123/abc@a/b,http://c:80/d,http://me:4-5/6@e", "https://a/b,http://c:80/d,http://e"),
        *[(text, text) for text in ["Did you mean me@host? Set a=b", "x?a=b:c", "http://[::1]:80/a@b#c http://a:80"]],
    ],
)
def test_secrets_leave_a_url(text, public):
    assert redact(text) == public


def test_the_advice_about_a_header_keeps_a_urls_token(server):
    Path("a.csv").write_text("".join(f"1,{text}\n" for text in sentences(9)))
    with pytest.raises(UserError, match="no header") as refusal:
        documents(url := f"{server.url}/a.csv?token=hunter2")
    [fix] = re.findall("--set '(.*?)'", str(refusal.value))
    assert small(f"data.path={url}", fix).data.sources[0].path == url and documents(url, fix) == 9


def test_a_password_that_reads_as_a_port_is_neither_sent_nor_shown(server):
    with pytest.raises(UserError, match="%2F") as refusal:
        documents(f"{server.url}/hunter2@127.0.0.1/rows.jsonl")  # The user is 127.0.0.1, and the password PORT/hunter2.
    assert "hunter2" not in str(refusal.value) and not server.requests


@pytest.mark.parametrize("streaming", [False, True])
def test_no_message_name_or_cached_file_holds_a_urls_secret(server, streaming, capsys):
    def opened(name):
        url = server.url.replace("://", "://me:hunter2@") + f"/{name}?token=hunter2"
        return open_data("data.cache_dir=cache", changes={"data.sources": [{"path": url, "streaming": streaming}]})[0]

    jsonl("rows", sentences(40))
    Path("bad.jsonl").write_text("{oops")
    server.faults = [503, None, "drop"]
    said = [str(opened("rows").state_dict())]
    for name in ("missing.jsonl", "bad.jsonl"):
        with pytest.raises(UserError, match=name) as caught:
            opened(name)
        said.append(str(caught.value))
    said += [*capsys.readouterr(), *(str(path.read_bytes()) for path in Path("cache").rglob("*") if path.is_file())]
    assert "trying again" in said[4] and "hunter2" not in "".join(said)


@pytest.mark.slow
def test_a_runs_config_alone_keeps_a_urls_secret_and_only_its_owner_can_read_it(server):
    url = server.url.replace("://", "://me:hunter2@") + f"/{jsonl('a.jsonl', sentences(99))}?token=hunter2"
    said = python("train.py", "--run-name", "r", "--set", *SMALL, *SHORT, f"data.path={url}")
    if IS_WHOLE:
        said += python("eval.py", "runs/r", "--data", url, "--json", "runs/scores.json")
    said += python("train.py", f"data.path={url}", status=2)  # argparse quotes what it does not know
    assert "hunter2" not in said and f"{server.url}/a.jsonl" in said
    keeping = [path for path in Path("runs").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert {(path.name, path.stat().st_mode & 0o777) for path in keeping} == {("config.yaml", 0o600)}
    assert Path("runs/r/summary.json").stat().st_mode == Path("a.jsonl").stat().st_mode


def test_a_download_waits_out_a_bad_server_and_leaves_no_part_behind(server, monkeypatch):
    jsonl("a.jsonl", sentences(30))
    waits = []
    monkeypatch.setattr(network, "TIMEOUT", 0.5)
    monkeypatch.setattr(network, "pause", lambda *failure, pause=network.pause: waits.append(pause(*failure)) or 0)
    server.faults = [(429, {"Retry-After": 9}), 503, "stall", "drop"]
    copy = remote.download(f"{server.url}/a.jsonl", Path("cache"))
    assert copy.read_bytes() == Path("a.jsonl").read_bytes() and waits[0] == 9 and len(waits) == 4
    server.faults = ["drop"] * network.TRIES
    with pytest.raises(UnreachableError):
        remote.download(f"{server.url}/a.jsonl", Path("other"))
    assert not [path for path in Path("other").rglob("*") if path.is_file()]
    server.requests.clear()
    with pytest.raises(UnreachableError, match="404"):
        remote.download(f"{server.url}/missing.jsonl", Path("cache"))
    assert len(server.requests) == 1


def test_a_url_is_checked_at_each_launch_and_its_copy_serves_in_an_outage(server, capsys):
    url = f"{server.url}/{jsonl('a.jsonl', sentences(100))}"
    assert documents(url) == 100
    jsonl("a.jsonl", sentences(300))
    assert documents(url) == 300
    jsonl("a.jsonl", sentences(300))  # a new ETag for the same content needs no new tokens
    assert documents(url) == 300 and len(list(Path("cache/corpora").glob("*/"))) == 2
    [copy] = Path("cache").glob("downloads/*/a.jsonl")
    copy.write_text("cut")
    assert documents(url, "data.tokenizer=char") == 300
    server.faults = [503] * 99
    assert documents(url) == 300 and "the cached copy is used" in capsys.readouterr().err


def table(rows, delimiter):
    writer = csv.DictWriter(text := io.StringIO(), ["id", "text"], delimiter=delimiter, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def columnar(rows, write):
    write(pa.Table.from_pylist([{"id": row["id"], "text": row["text"]} for row in rows]), file := io.BytesIO())
    return file.getvalue()


def arrow(new):
    def write(rows, file):
        with new(file, rows.schema) as writer:
            writer.write_table(rows, max_chunksize=3)

    return lambda rows: columnar(rows, write)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


FORMATS = {
    "jsonl": lines,
    "jsonl.gz": lambda rows: gzip.compress(lines(rows)),
    "jsonl.xz": lambda rows: lzma.compress(lines(rows), preset=0),
    "jsonl.zst": lambda rows: pa.compress(lines(rows), "zstd", asbytes=True),
    "json": lambda rows: json.dumps(rows, indent=1).encode("utf-16"),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": rows}).encode(),
    "csv": lambda rows: table(rows, ";"),
    "tsv": lambda rows: table(rows, "\t"),
    "parquet": lambda rows: columnar(rows, lambda rows, file: pq.write_table(rows, file, 3)),
    "arrow": arrow(pa.ipc.new_stream),
    "feather": arrow(pa.ipc.new_file),
}
TEXT = st.sampled_from(["007", "NA", "2024-01-02", "1e3", "true"]) | st.text('aé世 ,;"\n', min_size=1).map("x{}".format)
DRIFT = st.sampled_from([None, "u", 1, 2.5, "2024-01-02T03:04:05", {}, {"a": 1}, {"b": [{"c": None}]}, []])
ROWS = st.lists(st.fixed_dictionaries({"id": st.just("007"), "text": TEXT}, optional={"meta": DRIFT}), min_size=1)


@pytest.mark.slow
@hypothesis_settings(max_examples=15)
@given(ROWS, st.integers(1, 6))
def test_any_rows_in_any_format_are_the_same_streamed_or_not(site, tmp_path_factory, rows, block_rows):
    site.folder, site.faults = tmp_path_factory.mktemp("rows"), []
    config = small(f"data.block_rows={block_rows}", f"data.cache_dir={site.folder}")
    for name, write in FORMATS.items():
        (path := site.folder / f"a.{name}").write_bytes(write(rows))
        expected = rows if "json" in name else [{"id": row["id"], "text": row["text"]} for row in rows]
        local = Source(str(path), text_field="text")
        streamed = Source(f"{site.url}/a.{name}", text_field="text", streaming=True)
        assert [record.fields for record in sources.read_records(local, ["text"], site.folder)] == expected
        assert [record.fields for block in BlockReader(streamed, config).first_blocks() for record in block] == expected
        [shard] = sources.shards(local, ["text"], site.folder, print)  # as on a resume
        assert [record.fields for record in shard(block_rows)] == expected[block_rows:]


def test_a_server_that_knows_no_ranges_can_be_streamed_from(tmp_path):
    Path("a.parquet").write_bytes(FORMATS["parquet"](rows := [{"id": "1", "text": "a"}] * 5))
    with file_server(tmp_path, WholeFiles) as server:
        records = sources.read_records(Source(f"{server.url}/a.parquet", streaming=True), ["text"], Path("cache"))
        assert [record.fields for record in records] == rows


@pytest.mark.parametrize("start", [0, 1, 256, 299, 300, 700, 1000])
def test_parquet_rows_from_any_row_on_are_those_that_arrow_gives(start):
    rows = [{"id": i, "messages": [{"role": "user", "content": text}]} for i, text in enumerate(sentences(1000))]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet", 300)
    assert [record.fields for record in read_columnar(Path("a.parquet"), start)] == rows[start:]
    odd = read_columnar(Path("a.parquet"), start, ["id"], [["id", ">=", 100]])
    assert [record.fields["id"] for record in odd] == list(range(100 + start, 1000))


def streamed(server, kind):
    for shard in range(3):
        Path(f"{shard}.{kind}").write_bytes(FORMATS[kind]([{"id": "", "text": text} for text in sentences(25, shard)]))
    source = {"name": "web", "path": [f"{server.url}/{shard}.{kind}" for shard in range(3)], "streaming": True}
    return {"data.sources": [source], "data.block_rows": 10, "data.val_fraction": 0.2}


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet"])
def test_a_stream_gives_the_same_rows_through_a_failing_server(server, kind, capsys, monkeypatch):
    monkeypatch.setattr(remote, "BLOCK_BYTES", 2**13)
    settings = streamed(server, kind) | {"data.layout": "documents", "data.seq_len": 256}
    data, _ = open_data("data.cache_dir=a", changes=settings)
    per_epoch = 75 - len(data.validation["web"])
    expected = rows_of(data, 2 * per_epoch)
    data.close()
    data, _ = open_data("data.cache_dir=b", changes=settings)
    server.faults = [429, 500, "drop", None, None, "drop", None, 500, None, None, 429]
    assert rows_of(data, 2 * per_epoch) == expected and not server.faults
    data.close()
    assert "trying again" in capsys.readouterr().err
    first, second = expected[:per_epoch], expected[per_epoch:]
    assert first != second and sorted(first) == sorted(second) and data.validation["web"][0].ids.tolist() not in first


def local_stream(*settings, path="a.jsonl"):
    source = f"data.sources=[{{path: {path}, streaming: true}}]"
    return open_data(source, "data.val_fraction=0", "data.layout=documents", "data.seq_len=256", *settings)[0]


def test_the_next_block_is_ready_before_it_is_asked_for():
    jsonl("a.jsonl", sentences(30))
    [stream] = local_stream("data.block_rows=20").streams
    following = BlockStart(*stream.block(BlockStart()).metadata["next"])
    stream.wait()
    stream.reader.cursor.clear()
    Path("a.jsonl").unlink()
    corpus = stream.block(following)
    assert len(corpus.documents()) == 10
    assert BlockStart(*corpus.metadata["next"]) == BlockStart(epoch=1)


BAD_LINES = [b"{oops", b'{"text": "caf\xe9"}', b'{"body": "a"}', b'{"text": "", "body": "a"}', b"7"]


def with_bad_lines(blocks):
    """Blocks of 19 good rows and a bad one."""
    good = [lines({"text": text} for text in sentences(19, block)) for block in range(blocks)]
    Path("a.jsonl").write_bytes(b"".join(rows + BAD_LINES[n % 5] + b"\n" for n, rows in enumerate(good)))


def test_a_few_bad_rows_never_end_a_stream(capsys):
    with_bad_lines(6)
    rows = rows_of(local_stream("data.block_rows=20"), 3 * 6 * 19)
    assert len(set(map(tuple, rows))) == len({text for block in range(6) for text in sentences(19, block)})
    assert "a: 4 of 80 " in capsys.readouterr().err
    with pytest.raises(UserError, match="a.jsonl, line 20: not valid JSON"):
        local_stream("data.block_rows=20", "data.max_dropped=0")


def test_bad_rows_are_counted_over_all_blocks_and_launches():
    with_bad_lines(12)
    first, second = (local_stream("data.block_rows=20") for _ in range(2))
    first.take(7 * 19 + 3)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    second.take(3 * 19 - 3)  # the block that is read ahead is not judged until it is reached
    with pytest.raises(UserError, match=r"(?s)line 220.*11 of 220 .*data.max_dropped=0.05"):
        second.take(1)


def test_a_stream_that_is_all_validation_text_is_refused():
    jsonl("a.jsonl", sentences(30))
    with pytest.raises(UserError, match="nothing of a is left"):
        open_data("data.sources=[{path: a.jsonl, streaming: true}]", "data.val_path=a.jsonl")[0].take(1)


def sharded_stream(*settings):
    for shard in range(6) if not Path("set").exists() else []:
        Path("set").mkdir(exist_ok=True)
        jsonl(f"set/part-{shard}.jsonl", [f"Row {row} of shard {shard}." for row in range(20)])
    return open_data("data.sources=[{path: set, streaming: true}]", "data.layout=documents", *settings)[0]


def test_a_streams_held_out_text_is_the_same_for_every_seed():
    def held(data):
        parts = data.validation["set"], data.test["set"]
        return tuple(tuple(rows[i].ids.tolist()) for rows in parts for i in range(len(rows)))

    fractions = "data.val_fraction=0.2", "data.test_fraction=0.2"
    runs = [sharded_stream(*fractions, f"seed={seed}") for seed in range(3)]
    [texts] = set(map(held, runs))
    trained = [list(map(tuple, rows_of(data, 120 - len(texts)))) for data in runs]
    assert all(len({*rows, *texts}) == 120 for rows in trained) and trained[0] != trained[1]
    assert len({held(sharded_stream(*fractions, f"seed={seed}", "data.row_rules=1")) for seed in range(3)}) > 1

    branch = sharded_stream(*fractions, "seed=1")
    branch.load_state_dict(runs[0].state_dict(), is_branch=True)
    assert list(map(tuple, rows_of(branch, 9))) == trained[1][:9]


def test_a_streamed_folder_skips_empty_files_and_refuses_a_text_at_once():
    sharded_stream()
    Path("set/_SUCCESS").touch()
    assert len(set(map(tuple, rows_of(sharded_stream("data.val_fraction=0"), 250)))) == 120
    Path("set/zz.txt").write_text("A note.")
    with pytest.raises(UserError, match="documents and records.*\n.*zz.txt"):
        sharded_stream()


def test_a_stream_that_met_long_rows_resumes_without_them():
    jsonl("a.jsonl", [*sentences(20), *(f"{n} " * 300 for n in range(20)), *sentences(20, 5)])
    first, second = (local_stream("data.block_rows=20", f"data.too_long={how}") for how in ("refuse", "drop"))
    first.take(20)
    second.load_state_dict(first.state_dict())
    with pytest.raises(UserError, match="--resume.* drop"):
        first.take(1)
    assert len(set(map(tuple, rows_of(second, 20)))) == 20

    saved = SimpleNamespace(config=small("data.too_long=refuse"), step=1, folder="run")
    refuse_changes(saved, small("data.too_long=drop", "data.max_dropped=0.5"), is_branch=False)
    with pytest.raises(UserError, match="data.too_long: was refuse, now cut"):
        refuse_changes(saved, small("data.too_long=cut"), is_branch=False)


def test_a_stream_that_has_gained_a_shard_is_not_resumed():
    Path("set").mkdir()
    jsonl("set/0.jsonl", sentences(30))
    saved = local_stream(path="set").state_dict()
    jsonl("set/1.jsonl", sentences(30))
    with pytest.raises(UserError, match="the files of set have changed"):
        local_stream(path="set").load_state_dict(saved)


@pytest.mark.slow
def test_a_streamed_mixture_resumes_exactly_across_epochs(server):
    settings = streamed(server, "parquet")
    settings["data.sources"].append({"path": jsonl("local.jsonl", sentences(20)), "weight": 0.2})
    config = ["train.max_steps=14", "train.batch_size=16", "model.dropout=0.1"]
    train(small(*config, changes=settings), "straight")
    for stop in (3, 4, 11, "null"):
        train(small(*config, f"train.stop_after_step={stop}", changes=settings), "broken", resume=True)
    assert_same_run("runs/straight", "runs/broken")
    assert column("runs/broken", "epochs/web")[-1] >= 1 and column("runs/broken", "val_loss/local")


@pytest.mark.slow
def test_an_outage_saves_the_run_and_is_a_quick_error_at_the_next_start(server, monkeypatch):
    def config():
        return small("train.max_steps=25", "data.retry_minutes=0", changes=settings)

    def fail_from_now_on(data):
        begin_training(data)
        server.faults = [503] * 999

    settings, begin_training = streamed(server, "parquet"), Mixture.begin_training
    train(config(), "straight")
    with monkeypatch.context() as patch, pytest.raises(RunError, match="is saved"):
        patch.setattr(Mixture, "begin_training", fail_from_now_on)
        train(config(), "broken")
    with pytest.raises(UnreachableError):
        train(config(), "broken", resume=True)
    server.faults = []
    train(config(), "broken", resume=True)
    assert_same_run("runs/straight", "runs/broken")


@pytest.mark.slow
def test_after_data_py_a_stream_trains_with_no_network(tmp_path):
    with file_server(tmp_path, Web) as server:
        Path("c.yaml").write_text(json.dumps(streamed(server, "parquet")))
        python("data.py", "--config", "c.yaml", "--set", *SMALL, *SHORT, "data.cache_dir=ahead")
        python("train.py", "--config", "c.yaml", "--run-name", "online", "--set", *SMALL, *SHORT)
    python("train.py", "--config", "c.yaml", "--run-name", "offline", "--set", *SMALL, *SHORT, "data.cache_dir=ahead")
    assert_same_run("runs/online", "runs/offline")


ROW_BYTES, GROUP_ROWS, GROUPS = 1000, 10_000, 15
GROUP_BYTES = GROUP_ROWS * ROW_BYTES
READ = """
import sys, psutil, flatlm.sources.remote
from config import Source
from flatlm.sources.sources import read_records
before = peak = psutil.Process().memory_info().rss
for number, row in enumerate(read_records(Source(sys.argv[1], streaming=True), ["text"], None)):
    if number % 1000 == 0:
        peak = max(peak, psutil.Process().memory_info().rss)
print(number + 1, peak - before)
"""


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Serves two shards of 150 MB: web.parquet has 15 row groups, and lump.parquet has one."""
    folder, rows = tmp_path_factory.mktemp("shards"), GROUPS * GROUP_ROWS
    letters = np.random.default_rng(0).integers(97, 123, rows * ROW_BYTES, np.uint8)
    offsets = np.arange(rows + 1, dtype=np.int32) * ROW_BYTES
    texts = pa.StringArray.from_buffers(rows, pa.py_buffer(offsets), pa.py_buffer(letters))
    shard = pa.table({"text": texts, "number": np.arange(rows)})
    for name, group_rows in [("web", GROUP_ROWS), ("lump", rows)]:
        pq.write_table(shard, folder / f"{name}.parquet", group_rows, compression="none")
    del letters, texts, shard
    with file_server(folder, Web) as server:
        yield server
    for path in folder.iterdir():
        path.unlink()


@pytest.mark.slow
def test_a_run_exits_by_itself_and_a_resume_fetches_one_row_group(large):
    source = {"path": f"{large.url}/web.parquet", "streaming": True}
    settings = [f"data.sources=[{json.dumps(source)}]", "data.block_rows=100", "data.cache_dir=cache"]
    command = [warm_python(), ROOT / "train.py", "--run-name", "a", "--set", *SMALL, *SHORT, *settings]
    with subprocess.Popen([*command, "train.max_steps=100000"], env=os.environ, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(Path("runs/a/pid").exists, process)
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert sum(large.sent) < 2 * GROUP_BYTES

    data, _ = open_data(*settings)
    [state] = data.state_dict()
    place = [0, 0, (GROUPS - 2) * GROUP_ROWS + GROUP_ROWS // 2]
    large.sent.clear()
    data.load_state_dict([state | {"position": {"place": place, "row": 0, "digest": None}}])
    data.take(8)
    data.close()
    assert GROUP_BYTES / 2 < sum(large.sent) < 2 * GROUP_BYTES


@pytest.mark.in_ci("web")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["web", "lump"])
def test_memory_does_not_grow_with_the_shard(large, name):
    large.sent.clear()
    rows, growth = map(int, python("-c", READ, f"{large.url}/{name}.parquet", cwd=ROOT).split()[-2:])
    assert rows == GROUPS * GROUP_ROWS
    assert growth < 2 / 3 * GROUPS * GROUP_BYTES
    assert sum(large.sent) < 1.2 * GROUPS * GROUP_BYTES
