"""Trackers and the console: no secret leaves, and no failure ends or hangs a run. wandb is offline or on loopback."""

import contextlib
import http.server
import json
import threading
from pathlib import Path

import pytest
from helpers import ROOT, SHORT, SMALL, column, file_server, needs_whole_copy, python, small
from hypothesis import given
from hypothesis import strategies as st

from flatlm.common import console
from flatlm.common.errors import UserError
from flatlm.monitoring import trackers
from flatlm.monitoring.metrics import Tracker, read_metrics
from train import train

CONFIG = small()


@pytest.fixture
def wandb_env(tmp_path, monkeypatch):
    for name in ("WANDB_API_KEY", "WANDB_MODE", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    with file_server(".", Api) as server:
        server.status = 403
        env = {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": server.url}
        yield server, env | {"PYTHONPATH": str(ROOT)}


class Api(http.server.BaseHTTPRequestHandler):
    """Refuses with `server.status`. At 200 it lets a run start, and then takes none of its data."""

    def do_POST(self):
        asked = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        project = {"id": "1", "name": "flatlm", "entity": {"id": "1", "name": "me"}}
        bucket = {"id": "1", "name": "a", "displayName": "a", "config": "{}", "project": project}
        data = {"viewer": {"id": "1", "entity": "me"}, "upsertBucket": {"bucket": bucket, "inserted": True}}
        body = json.dumps({"data": data}).encode()
        self.send_response(self.server.status if b"createRunFiles" not in asked and "graphql" in self.path else 503)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        return None


def records(file):
    """wandb's transaction log: all that `wandb sync` would upload. It is LevelDB's format, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, found, pending = Path(file).read_bytes(), 7, [], b""
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            found, pending = [*found, Record.FromString(pending)], b""
        at += -at % 2**15 if -at % 2**15 < 7 else 0
    return found


def test_a_project_that_wandb_would_refuse_is_refused_before_the_folder_is_made():
    with pytest.raises(UserError, match="TEAM/PROJECT"):
        train(small("log.trackers=wandb", "log.project=a/b/c"))
    assert not Path("runs").exists()


@pytest.mark.parametrize("method", ["__init__", "log", "finish"])
@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_tracker_that_raises_or_hangs_costs_one_warning(method, fault, monkeypatch, capsys):
    release = threading.Event()
    methods = dict.fromkeys(["__init__", "log", "finish"], lambda *_: None)
    methods[method] = lambda *_: release.wait() and None if fault == "hangs" else 1 / 0
    monkeypatch.setattr(trackers, "TensorBoard", type("Faulty", (), methods))
    monkeypatch.setattr(trackers, "WAIT", 0.02 if fault == "hangs" else 60)
    with Tracker(Path(), small("log.trackers=tensorboard"), 0, 2, True) as tracker:
        tracker.log({"step": 1, "loss": 2.0})
        tracker.log({"step": 2, "loss": 1.0})
    release.set()
    assert column(".", "loss") == [2, 1] and capsys.readouterr().err.count("tensorboard failed") == 1


@given(st.text(min_size=1, max_size=8, alphabet='\r\n\t\x1b\x00\x85,;"= a'))
def test_any_name_of_a_reward_leaves_metrics_csv_readable(name):
    Path("metrics.csv").unlink(missing_ok=True)
    with console.silence(), Tracker(Path(), CONFIG, 0, 2, True) as tracker:
        for step in (1, 2):
            tracker.log({"step": step, f"reward/{name * 9}": 0.5})
    assert [list(row.values()) for row in read_metrics(Path())] == [[1, 0.5], [2, 0.5]]


def test_escape_codes_do_not_reach_the_terminal(capsys):
    console.say("a\x1b]0;title\x07\x9b2J\rb\r\n\tc")
    with contextlib.suppress(SystemExit), console.command():
        raise UserError("column \x1b[31m")
    assert capsys.readouterr() == ("a\\x1b]0;title\\x07\\x9b2J\\x0db\n\tc\n", "error: column \\x1b[31m\n")


@pytest.mark.slow
def test_trackers_get_the_metrics_and_no_secret_and_wandb_continues_its_run(wandb_env):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = [
        "log.sample_prompt=SECRET",
        "data.cache_dir=SECRET",
        "log.trackers=wandb,tensorboard",
        "log.project=team/proj",
    ]
    command = ["train.py", "--resume", "--set", *SMALL, *SHORT, *settings]
    assert "wandb runs offline" in python(*command, "train.stop_after_step=3", env=wandb_env[1], input=b"")
    python(*command, env=wandb_env[1], input=b"")
    events = EventAccumulator("runs/tiny/tensorboard").Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(column("runs/tiny", "loss"))
    first, second = sorted(Path("runs/tiny/wandb").glob("offline-*/*.wandb"))
    uploaded = [first, *first.parent.glob("files/**/*.*")]
    assert first.name == second.name and not any(b"SECRET" in path.read_bytes() for path in uploaded)
    found = records(second)
    [run, *_] = [record.run for record in found if record.HasField("run")]
    assert (run.entity, run.project) == ("team", "proj") and "optim.lr" in {item.key for item in run.config.update}
    assert any(record.metric.glob_name == "*" and record.metric.step_metric == "step" for record in found)
    steps = [i.value_json for r in found for i in r.history.item if "step" in (i.key, *i.nested_key)]
    assert steps == ["4", "5", "6"] and [r.exit.exit_code for r in found if r.HasField("exit")] == [0]


@needs_whole_copy
@pytest.mark.slow
def test_rollouts_go_to_wandb_as_a_table(wandb_env):
    program = """from pathlib import Path
from config_io import load_config
from flatlm.monitoring.metrics import Tracker
from flatlm.posttrain.rl.online import write_rollouts
with Tracker(Path.cwd(), load_config(None, ["log.trackers=wandb"]), 0, 9, True) as tracker:
    write_rollouts(tracker, 3, [[{"prompt": [{"role": "user"}], "reward": None}], [{"prompt": "b", "reward": 0.5}]])"""
    assert "failed" not in python("-c", program, env=wandb_env[1])
    [table] = [json.loads(path.read_bytes()) for path in Path("wandb").glob("offline-*/files/**/*.table.json")]
    assert table["columns"] == ["step", "group", "prompt", "reward"]
    assert table["data"] == [[3, 0, '[{"role": "user"}]', None], [3, 1, "b", 0.5]]


@pytest.mark.slow
def test_a_server_that_refuses_leaves_wandb_offline_and_a_crash_shows_as_failed(wandb_env):
    env = wandb_env[1] | {"WANDB_API_KEY": "a" * 40}
    output = python("train.py", "--set", *SMALL, *SHORT, "log.trackers=wandb", "model.init_std=1e30", env=env, status=1)
    assert "could not start online" in output and "wandb runs offline" in output
    [file] = Path("runs/tiny/wandb").glob("offline-*/*.wandb")
    assert [record.exit.exit_code for record in records(file) if record.HasField("exit")] == [1]


@pytest.mark.full
def test_an_upload_that_never_ends_is_given_up_and_wandb_offline_is_obeyed_despite_a_login(wandb_env):
    server, env = wandb_env
    server.status = 200
    Path(".netrc").write_text(f"machine {server.url.removeprefix('http://')}\n  login user\n  password {'a' * 40}\n")
    program = """import flatlm
from flatlm.monitoring import trackers
trackers.WAIT = 3
flatlm.train({"train.max_steps": 1, "eval.max_batches": 1, "log": {"trackers": ["wandb"], "plot": False}})"""
    output = python("-c", program, env=env)
    assert "finished at step 1" in output and "runs offline" not in output and "wandb failed" not in output
    python("-m", "wandb", "offline", env=env)
    assert "wandb runs offline" in python("-c", program, env=env)
