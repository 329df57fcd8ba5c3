import contextlib
import http.server
import itertools
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import warm
from safetensors.torch import load_file

import train
from config import ModelConfig
from config_io import load_config, updated
from data import Data
from flatlm import extensions
from flatlm.models.building import new_model
from flatlm.monitoring.metrics import read_metrics
from flatlm.setup.resolve_config import resolve
from flatlm.shipped import EXTENSIONS
from flatlm.sources.builtin_data import BUILTIN

ROOT = Path(__file__).parent.parent
WORDS = "the cat sat on a mat and dog ran far from it while birds sang in tall green trees near café".split()  # noqa: SIM905
SMALL = ["model.n_layers=2", "model.d_model=32", "model.n_heads=2", "data.seq_len=32"]
SHORT = ["train.max_steps=6", "train.batch_size=4", "log.interval=1", "log.plot=false", "log.sample_tokens=4"]
SHORT += ["eval.max_batches=2", "train.precision=fp32", "train.device=cpu", "data.too_long=cut"]
IS_WHOLE = all(map(extensions.has, EXTENSIONS))  # False in a copy from `flatlm new DIR --core`
needs_whole_copy = pytest.mark.skipif(not IS_WHOLE, reason="this copy leaves out the extensions")


def skip_if_an_extension_is_missing(error):
    """Given the text of an error. A whole copy never skips."""
    if not IS_WHOLE and (found := re.search(r"needs flatlm/\w+, which this copy leaves out", error)):
        pytest.skip(found[0])


def export(*arguments):
    """For a test of the core that ends with an export."""
    return extensions.load("export", "an export").export(*arguments)


def sentences(count, seed=0, longest=20):
    rng = random.Random(seed)
    return [f"{i} " + " ".join(rng.choices(WORDS, k=rng.randint(2, longest))) + "." for i in range(count)]


def jsonl(path, rows):
    rows = [{"text": row} if isinstance(row, str) else row for row in rows]
    Path(path).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def few_sums():
    """The setting for the first rows of builtin:arithmetic, which every objective can read."""
    return f"data.path={jsonl('sums.jsonl', itertools.islice(BUILTIN['arithmetic']('train'), 120))}"


def small(*overrides, changes=None):
    """A config that trains in a moment. With model.init_from, the shape is left to that."""
    shape = SMALL[-1:] if any(o.startswith("model.init_from") for o in overrides) else SMALL
    return updated(load_config(None, [*shape, *SHORT, *overrides]), changes)


def open_data(*overrides, changes=None):
    config, tokenizer, _ = resolve(small(*overrides, changes=changes))
    return Data(config, tokenizer), tokenizer


def rows_of(data, count):
    return [rows[index].ids.tolist() for rows, index in data.take(count)]


def random_model(**switches):
    torch.manual_seed(0)
    model = new_model(ModelConfig(**{"n_layers": 2, "d_model": 32, "vocab_size": 257, "max_positions": 32} | switches))
    for p in model.parameters():
        p.data += 0.1 * torch.randn_like(p)
    return model.eval()


def first_step(config, name=None, branch=None):
    """Start a run, and stop it just before its first forward pass. Returns its objective, engine and micro-batches."""

    class Reached(BaseException):
        pass

    def stop(objective, engine, batches, *counts):
        raise Reached(objective, engine, batches)

    with patch.object(train, "accumulate_gradients", stop), pytest.raises(Reached) as reached:
        train.train(config, name, branch=branch)
    return reached.value.args


def warm_python():
    """An executable to use in place of `sys.executable`. torchrun starts its workers with it too."""
    if "PYTHON_EXEC" not in os.environ:
        os.environ["PYTHON_EXEC"] = warm.start()
    return os.environ["PYTHON_EXEC"]


def python(*arguments, status=0, env=None, cold=False, **options):
    """Run a script of the repository, or with `-m` a module, as a user would. `cold`: with nothing imported yet."""
    first = ROOT / arguments[0] if str(arguments[0]).endswith(".py") else arguments[0]
    executable = sys.executable if cold or "preexec_fn" in options else warm_python()
    command = [executable, *map(str, [first, *arguments[1:]])]
    env = os.environ | {"PYTHON_EXEC": executable} | (env or {})
    done = subprocess.run(command, capture_output=True, env=env, timeout=400, **options)
    output = (done.stdout + done.stderr).decode(errors="replace")
    skip_if_an_extension_is_missing(output)
    assert done.returncode == status, output
    return output


def history(run):
    """metrics.csv without the timings."""
    return [{k: v for k, v in row.items() if "sec" not in k} for row in read_metrics(Path(run))]


def column(run, name):
    return [row[name] for row in read_metrics(Path(run)) if name in row]


def last_tensors(run, file="model.safetensors"):
    return load_file(max(Path(run).glob("checkpoint-0*")) / file)


def assert_same_run(a, b):
    assert history(a) == history(b)
    for file in max(Path(a).glob("checkpoint-0*")).glob("*.safetensors"):
        torch.testing.assert_close(last_tensors(a, file.name), last_tensors(b, file.name), rtol=0, atol=0)


def wait_for(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def free_port():
    with socket.socket() as s:
        s.bind(("127.0.0.1", 0))
        return s.getsockname()[1]


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not beside the checkout")
    return str(path)


def edited_copy(folder, file=None, old=None, new=None):
    """The sources in a folder of their own, with one edit."""
    folder = Path(folder).resolve()
    for name in ("configs", "experiments", "flatlm"):
        shutil.copytree(ROOT / name, folder / name)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)
    if file:
        text = (folder / file).read_text(encoding="utf-8")
        assert old in text
        (folder / file).write_text(text.replace(old, new), encoding="utf-8")
    return folder


class FileHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        fault = self.server.faults.pop(0) if self.command == "GET" and self.server.faults else None
        if isinstance(fault, int):
            return self.send_error(fault)
        self.send_file(Path(self.server.folder, self.path.lstrip("/")), drop=fault == "drop")

    do_HEAD = do_GET

    def send_file(self, path, drop=False, headers=None):
        if not path.is_file():
            return self.send_error(404)
        size = path.stat().st_size
        asked = self.headers.get("Range")
        first, last = asked.removeprefix("bytes=").split("-") if asked else (0, "")
        start = int(first)
        stop = min(int(last) + 1, size) if last else size
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(stop - start))
        self.send_header("Accept-Ranges", "bytes")
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        count = (stop - start) // 2 if drop else stop - start
        if self.command == "GET" and count:
            with path.open("rb") as file, contextlib.suppress(ConnectionError):
                self.server.sent.append(self.connection.sendfile(file, start, count))

    def log_message(self, *args):
        return None


def hub_settings(server):
    """The environment of a process that takes `server` for the hub, with a cache in the current folder."""
    home = Path("hf").resolve()
    return {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


@contextlib.contextmanager
def file_server(folder, handler=FileHandler):
    """Serves a folder on loopback. `server.sent` has the size of each answer.

    A fault is a status, or "drop". Each entry of `server.faults` spoils one GET of a FileHandler.
    `server.outages` maps a pattern of paths to the fault with which the hub of servers.py answers them.
    """
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.folder = folder
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.faults = []
    server.outages = {}
    server.sent = []
    server.requests = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
