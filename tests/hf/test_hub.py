"""A hub on loopback. Each use of it is a process of its own, because its address is read at import."""

import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, SHORT, SMALL, assert_same_run, file_server, hub_settings, python, sentences
from servers import Hub, commit

pytestmark = pytest.mark.slow

START = """
import json, sys, time
from flatlm.common import hub, network
from flatlm.common.console import command
network.TIMEOUT, waits = 0.25, []
time.sleep = waits.append
network.pause = lambda *failure, pause=network.pause: waits.append(pause(*failure)) or 0
def show(*values):
    print("\\nRESULT", json.dumps(values))
with command():
"""
BASE = {"config.json": "old", "model.safetensors": "old", "templates/a.jinja": "old"}


@pytest.fixture
def hub(tmp_path):
    Path("work").mkdir()
    with file_server(tmp_path / "served", Hub) as server:
        yield server


def run(hub, code, status=0, **env):
    """What the code passes to `show`, or else the output."""
    script = START + "".join(f"    {line}\n" for line in code.strip().splitlines())
    output = python("-c", script, status=status, env=hub_settings(hub) | {"PYTHONPATH": str(ROOT)} | env, cwd="work")
    return output if status else json.loads(output.partition("\nRESULT")[2].partition("\n")[0])


def text_of(file, name="our/base"):
    return f"hub.find_file('{name}', '{file}').read_text()"


def test_a_name_stays_at_one_commit_and_a_stored_one_comes_back(hub):
    old = commit(hub.folder, "our/base", BASE)
    _, pins = run(hub, f"show({text_of('config.json')}, hub.pinned())")
    new = commit(hub.folder, "our/base", dict.fromkeys([*BASE, "extra"], "new"))
    assert pins == {"models/our/base@main": old}
    code = f"show({text_of('model.safetensors')}, hub.find_file('our/base', 'extra'), hub.locate('our/base'))"
    assert run(hub, code) == ["old", None, ["our/base", old]]
    hub.requests.clear()
    assert run(hub, code)[0] == "old" and not hub.requests

    code = f"""
import huggingface_hub
huggingface_hub.snapshot_download('our/base')
newest = {text_of("config.json")}
hub.pin({pins})
folder = hub.folder('our/base', ['*.jinja'])
show(newest, (folder / 'templates/a.jinja').read_text(), {text_of("extra", f"our/base@{new}")})"""
    assert run(hub, code) == ["new", "old", "new"]


def test_passing_failures_are_waited_out_for_as_long_as_the_hub_asks(hub):
    commit(hub.folder, "our/base", BASE)
    limited = (429, {"RateLimit": '"api";r=0;t=40', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'})
    hub.outages = {"models/our/base(/revision/main)?$": [(429, {"Retry-After": 7}), 503, "stall", limited]}
    hub.outages |= {"/tree/": [503], "safetensors": [503, None, "drop"]}
    text, waits = run(hub, f"show({text_of('model.safetensors')}, waits)")
    assert text == "old" and (waits[0], waits[3]) == (7, 40) and not any(hub.outages.values())


@pytest.mark.in_ci("503")
@pytest.mark.parametrize("pattern, fault", [("/api/", 503), ("/tree/", 403), ("jinja", 404)])
def test_a_failed_request_is_not_an_absent_file(hub, pattern, fault):
    commit(hub.folder, "our/base", BASE)
    hub.outages[pattern] = fault
    assert "Check the name, the network" in run(hub, "hub.find_file('our/base', 'templates/a.jinja')", status=2)


def test_a_cache_that_may_be_incomplete_serves_only_if_it_is_declared_whole(hub):
    commit(hub.folder, "our/base", BASE)
    run(hub, "import huggingface_hub\nhuggingface_hub.hf_hub_download('our/base', 'config.json')\nshow()")
    hub.outages[""] = 503
    code = f"show({text_of('config.json')}, hub.find_file('our/base', 'templates/a.jinja'))"
    assert "set HF_HUB_OFFLINE=1" in run(hub, code, status=2)
    assert run(hub, code, HF_HUB_OFFLINE="1") == ["old", None]


def test_a_wrong_name_is_an_error_at_once(hub):
    assert "our/bsae is not a folder" in run(hub, "hub.find_file('our/bsae', 'config.json')", status=2)
    assert len(hub.requests) == 1


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), 4)
    return file.getvalue()


READ = """
from pathlib import Path
from config import Source
from flatlm.sources.sources import read_records
def read(name, **keys):
    source = Source(name, text_field='text', encoding='cp1252', **keys)
    return [row.fields for row in read_records(source, ['text'], Path('cache'))]
"""


def test_a_dataset_gives_the_same_rows_streamed_or_not(hub):
    drifting = [{"text": "a", "url": None, "meta": {}}, {"text": "b", "url": "u", "meta": {"on": "2024-01-02"}}]
    rows = [{"text": text, "n": n} for n, text in enumerate(sentences(10))]
    card = "---\nconfigs: [{config_name: a, data_files: a.parquet, columns: [text], filters: [[n, '>', 6]]}]\n---"
    datasets = {
        "json": {
            "data/train-0.jsonl": lines(drifting[:1]),
            "data/train-1.jsonl.gz": gzip.compress(lines(drifting).encode()),
        },
        "csv": {"train.csv": "text\n007\nNA\né\n".encode()},
        "splits": {"train.parquet": parquet(rows[:7]), "test.parquet": parquet(rows[7:])},
        "card": {"README.md": card, "a.parquet": parquet(rows)},
        "lines": {"a.txt": "one\ntwo\n"},
    }
    for name, files in datasets.items():
        commit(hub.folder, f"our/{name}", files)
    hub.outages["api/datasets/our/json"] = [429, 503]
    code = f"""{READ}
def split_of(name):
    return 'train+test' if name == 'splits' else None
both = [[read(f'our/{{n}}', split=split_of(n), streaming=s) for n in {list(datasets)}] for s in (False, True)]
show(*both, read('our/splits', split='train[:2]'))"""
    expected = [drifting[:1] + drifting, [{"text": "007"}, {"text": "NA"}, {"text": "é"}], rows]
    expected += [[{"text": row["text"]} for row in rows[7:]], [{"text": "one"}, {"text": "two"}]]
    assert run(hub, code) == [expected, expected, rows[:2]]


@pytest.mark.full
def test_a_held_out_dataset_gives_the_split_of_its_role(hub):
    for name, splits in {"three": "train validation test", "one": "train", "two": "train test"}.items():
        commit(hub.folder, f"our/{name}", {f"{split}.jsonl": lines([{"text": split}]) for split in splits.split()})
    code = f"""{READ}
from config import DataConfig
from flatlm.common.errors import UserError
from flatlm.sources.sources import held_out_sources
def held(name, role, **keys):
    [source] = held_out_sources([Source(name)], DataConfig(**keys), role)
    try:
        return read(name, split=source.split)[0]['text']
    except UserError as error:
        return str(error).partition('.')[0]
found = [held(f'our/{{name}}', 'validation') for name in ('three', 'one', 'two')]
show(*found, held('our/three', 'test'), held('our/three', 'validation', row_rules=1))"""
    assert run(hub, code) == [
        "validation",
        "train",
        "our/two has no split validation, only: train, test",
        "test",
        "train",
    ]


@pytest.mark.full
def test_another_cached_commit_never_stands_in_for_the_pinned_one(hub):
    old = commit(hub.folder, "our/text", {"a.txt": "old"})
    commit(hub.folder, "our/text", {"a.txt": "new"})
    assert run(hub, f"{READ}show(read('our/text'))") == [[{"text": "new"}]]
    hub.outages[""] = 503
    assert "cannot open our/text" in run(hub, f"{READ}read('our/text', revision='{old}')", status=2)


@pytest.mark.full
def test_a_stream_whose_repository_has_grown_resumes_on_its_own_commit(hub):
    shards = {f"train-{n}.jsonl": lines({"text": text} for text in sentences(8, n)) for n in range(8)}
    sha = commit(hub.folder, "our/web", dict(list(shards.items())[:5]))
    settings = [*SMALL, *SHORT, "data.sources=[{path: our/web, streaming: true}]", "data.val_fraction=0"]

    def train(name, *more):
        python("train.py", "--run-name", name, "--set", *settings, *more, env=hub_settings(hub), cwd="work")

    train("straight", "data.cache_dir=a")
    train("broken", "data.cache_dir=a", "train.stop_after_step=2")
    commit(hub.folder, "our/web", shards)
    train("broken", "data.cache_dir=b", "train.stop_after_step=null", "--resume")
    assert_same_run("work/runs/straight", "work/runs/broken")
    assert sha in Path("work/runs/broken/summary.json").read_text()
