import contextlib
import http.server
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from config import ModelConfig
from config_io import load_config, updated
from data import Data
from model import Transformer
from plan import resolve
from tracking import read_metrics

ROOT = Path(__file__).parent.parent
WORDS = [
    "the",
    "cat",
    "sat",
    "on",
    "a",
    "mat",
    "and",
    "dog",
    "ran",
    "far",
    "from",
    "it",
    "while",
    "birds",
    "sang",
    "in",
    "tall",
    "green",
    "trees",
    "near",
    "café",
]
SMALL = ["model.n_layers=2", "model.d_model=32", "model.n_heads=2", "data.seq_len=32"]
SHORT = ["train.max_steps=6", "train.batch_size=4", "log.interval=1", "log.plot=false", "log.sample_tokens=4"]
SHORT += ["eval.max_batches=2", "train.precision=fp32", "train.device=cpu"]


def sentences(count, seed=0, longest=20):
    rng = random.Random(seed)
    return [f"{i} " + " ".join(rng.choices(WORDS, k=rng.randint(2, longest))) + "." for i in range(count)]


def jsonl(path, rows):
    rows = [{"text": row} if isinstance(row, str) else row for row in rows]
    Path(path).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)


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
    model = Transformer(
        ModelConfig(**{"n_layers": 2, "d_model": 32, "vocab_size": 257, "max_positions": 32} | switches)
    )
    for p in model.parameters():
        p.data += 0.1 * torch.randn_like(p)
    return model.eval()


def python(*arguments, status=0, env=None, **options):
    """Run a script of the repository, or with `-m` a module, as a user would."""
    first = ROOT / arguments[0] if str(arguments[0]).endswith(".py") else arguments[0]
    command = [sys.executable, *map(str, [first, *arguments[1:]])]
    done = subprocess.run(command, capture_output=True, env=os.environ | (env or {}), timeout=400, **options)
    output = (done.stdout + done.stderr).decode(errors="replace")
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
    for name in ("configs", "experiments"):
        shutil.copytree(ROOT / name, folder / name)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)
    if file:
        text = (folder / file).read_text(encoding="utf-8")
        assert old in text
        (folder / file).write_text(text.replace(old, new), encoding="utf-8")
    return folder


@contextlib.contextmanager
def file_server(folder):
    """Serves a folder on loopback. Each entry of `server.faults` spoils one GET: a status, or "drop"."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = Path(folder, self.path.lstrip("/"))
            fault = server.faults.pop(0) if self.command == "GET" and server.faults else None
            if not path.is_file() or isinstance(fault, int):
                return self.send_error(fault if isinstance(fault, int) else 404)
            content, asked = path.read_bytes(), self.headers.get("Range")
            first, last = asked.removeprefix("bytes=").split("-") if asked else (0, "")
            body = content[int(first) : int(last) + 1 if last else None]
            self.send_response(206 if asked else 200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Accept-Ranges", "bytes")
            if asked:
                self.send_header("Content-Range", f"bytes {first}-{int(first) + len(body) - 1}/{len(content)}")
            self.end_headers()
            if self.command == "GET":
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

        do_GET = do_HEAD

        def log_message(self, *args):
            return None

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.faults, server.url = [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
