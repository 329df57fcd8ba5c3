"""What is chosen for devices that are not here, and each such path on the CPU against the plain one."""

import contextlib
import functools
import itertools
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from helpers import ROOT, export, needs_whole_copy, python, random_model, small, warm_python
from torch.nn.attention import varlen

from flatlm.common import hardware
from flatlm.common.errors import UserError
from flatlm.common.hardware import Features
from flatlm.distributed.engine import Engine
from flatlm.layers import compiling, fast, masks
from flatlm.layers.head import Scoring, log_probs
from flatlm.layers.kernels import trials
from flatlm.layers.kernels.grouped import runs_grouped_mm
from flatlm.layers.kv_cache import KVCache
from flatlm.models.building import make_model
from flatlm.setup.plan import choose_compile
from flatlm.setup.resolve_config import resolve
from model import attention
from train import train

CPU, BF16, FP16, FP32 = torch.device("cpu"), torch.bfloat16, torch.float16, torch.float32
A100 = Features("cuda", (8, 0), bf16=True, flash=True, memory=2**36, varlen=True)
DEVICES = {
    "T4": Features("cuda", (7, 5), memory=2**34),
    "A100": A100,
    "H100": A100._replace(generation=(9, 0), cudnn=True, grouped_mm=True),
    "MPS": Features("mps", memory=2**34),
}


@contextlib.contextmanager
def pretending(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(hardware._features, "cpu", DEVICES[name])
        yield


def test_the_precision_of_each_device():
    assert [hardware.precision(device) for device in DEVICES.values()] == ["fp16", "bf16", "bf16", "fp32"]
    assert hardware.precision(Features("cuda", (6, 1))) == "fp32"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="it stands in for Linux's driver")
def test_a_gpu_that_torch_cannot_use_is_an_error_unless_the_cpu_is_asked_for():
    Path("driver.c").write_text(
        '#include <stdlib.h>\nint cuInit(int flags) { return getenv("CUDA_VISIBLE_DEVICES") ? 100 : 0; }'
    )
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", "libcuda.so.1", "driver.c"], check=True)
    script = """if True:
        import os, pytest
        from flatlm.common.errors import UserError
        from flatlm.common.hardware import choose_device
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        pytest.raises(UserError, choose_device, "auto").match("(?s)has an NVIDIA GPU.*pip install.*train.device=cpu")
        assert choose_device("cpu").type == "cpu"
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert choose_device("auto").type == "cpu"
    """
    python("-c", script, cold=True, cwd=ROOT, env={"LD_LIBRARY_PATH": str(Path.cwd())})


@pytest.mark.parametrize(
    "name, dtype, width, dropout, expected",
    [
        ("T4", FP16, 64, 0, ["repeated", "repeated", "repeated"]),
        ("A100", BF16, 64, 0, ["shared", "varlen", "repeated"]),
        ("H100", BF16, 64, 0, ["cudnn", "varlen", "repeated"]),
        ("H100", BF16, 64, 0.1, ["shared", "shared", "repeated"]),
        ("H100", BF16, 20, 0, ["repeated", "repeated", "repeated"]),
        ("H100", FP32, 64, 0, ["repeated", "repeated", "repeated"]),
        ("MPS", FP32, 64, 0, ["shared", "shared", "shared"]),
    ],
)
def test_the_kernel_for_rows_documents_and_a_mask_with_grouped_keys(name, dtype, width, dropout, expected, monkeypatch):
    def sdpa(q, k, *_, **__):
        keys = "repeated" if k.shape == q.shape else "shared"
        found.append("cudnn" if torch.backends.cuda.cudnn_sdp_enabled() else keys)
        return q

    found, q, k = [], torch.zeros(1, 4, 12, width, dtype=dtype), torch.zeros(1, 2, 12, width, dtype=dtype)
    monkeypatch.setattr(F, "scaled_dot_product_attention", sdpa)
    monkeypatch.setattr(varlen, "varlen_attn", lambda q, *_, **__: found.append("varlen") or q)
    hardware.choose_device("auto")
    with pretending(name):
        for visible in (masks.Visible(), masks.Visible(None, masks.pack((12,), 1, CPU)), masks.band(12, 12, 4, CPU)):
            attention(q, k, k, visible, dropout)
        assert runs_grouped_mm(torch.empty(8, 320, 448), dtype) == (name == "H100" and dtype == BF16)
    assert found == expected


def test_auto_compiles_a_run_of_some_minutes_whether_it_waits_for_the_gpu_or_for_python():
    def repays(flops, block_calls):
        return [name for name, device in DEVICES.items() if hardware.compile_repays(device, flops, block_calls)]

    assert repays(1e15, 6_000) == [] and repays(1e16, 6_000) == ["T4"]
    assert repays(1e18, 6_000) == repays(1e15, 600_000) == ["T4", "A100", "H100"]


def documented_varlen(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size):
    """torch has no CPU kernel for varlen_attn. This computes what flash attention's documentation says."""
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32 and query.shape[1] == key.shape[1]
    assert max_q >= cu_seq_q.diff().max() and max_k == cu_seq_k.diff().max()
    left, right = window_size
    outputs = []
    for (a, b), (c, d) in zip(*(itertools.pairwise(x.tolist()) for x in (cu_seq_q, cu_seq_k)), strict=True):
        behind = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)  # aligned at the last query and key
        mask = (behind >= -right) & ((behind <= left) | (left == -1))
        q, k, v = (x.transpose(0, 1) for x in (query[a:b], key[c:d], value[c:d]))
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask).transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture
def varlen_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(varlen, "varlen_attn", lambda *a, **k: calls.append(1) or documented_varlen(*a, **k))
    return calls


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("form", ["rows", "documents", "shared", "window", "padding"])
def test_each_devices_paths_match_the_plain_twins(name, form, varlen_calls):
    model = random_model(n_kv_heads=2, tie_embeddings=True, window=5 if form in ("window", "shared") else None)
    ids = torch.randint(257, (1, 17) if form == "shared" else (2, 12))

    def call(*weights, **options):
        lengths = {"documents": (5, 7, 12), "shared": masks.shared_layout([9, 8, 10], [9, 3, 5], CPU)}.get(form)
        cache = KVCache(12, torch.arange(12) >= torch.tensor([[0], [4]])) if form == "padding" else None
        return model(ids, ids.roll(1), *weights, lengths=lengths, cache=cache, **options)

    def results():
        logp, entropy = call(entropy=True)
        total = logp.sin().sum() + call(torch.ones(ids.shape))
        return logp, entropy, torch.cat([g.flatten() for g in torch.autograd.grad(total, list(model.parameters()))])

    with fast.plain():
        expected = results()
    dtype = {"fp16": FP16, "bf16": BF16}.get(hardware.precision(DEVICES[name]))
    with pretending(name), torch.autocast("cpu", dtype, enabled=bool(dtype)):
        found = results()
    for ours, plain in zip(found, expected, strict=True):
        assert (ours - plain).norm() < {None: 1e-5, FP16: 1e-2, BF16: 5e-2}[dtype] * plain.norm()
    assert len(varlen_calls) == (4 if form not in ("rows", "padding") and dtype == BF16 else 0)  # one for each block


def test_torchs_own_varlen_accepts_our_call_forward_and_backward(monkeypatch):
    monkeypatch.setitem(hardware._features, "meta", DEVICES["H100"])
    q, k, v = (torch.empty(2, heads, 12, 16, dtype=BF16, device="meta", requires_grad=True) for heads in (4, 2, 2))
    with torch.profiler.profile() as profile:
        y = attention(q, k, v, masks.Visible(4, masks.pack((5, 7, 12), 2, q.device)))
    assert any("varlen" in event.name for event in profile.events()) and y.shape == q.shape
    assert [g.shape for g in torch.autograd.grad(y.sum(), [q, k, v])] == [q.shape, k.shape, v.shape]


def test_cudnns_attention_is_on_only_for_the_fixed_shapes_of_training(monkeypatch, varlen_calls):
    enabled, sdpa, q = [], F.scaled_dot_product_attention, torch.randn(1, 2, 12, 16, dtype=BF16)

    def noting(*args, **options):
        enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    hardware.choose_device("auto")
    with pretending("H100"):
        attention(q, q, q, masks.Visible())
        attention(q, q, q, masks.Visible(None, masks.pack((12,), 1, CPU)))
        with torch.no_grad():
            attention(q, q, q, masks.Visible())
    assert enabled == [True, False, False]


def raising(*args, **options):
    raise RuntimeError("no kernel image")


def not_causal(*args, window_size):
    return documented_varlen(*args, window_size=(-1, 999))


@pytest.mark.parametrize(
    "kernel, said", [(documented_varlen, ""), (raising, "no kernel image"), (not_causal, "differs")]
)
def test_a_gpu_path_that_fails_its_trial_is_turned_off_and_named(kernel, said, monkeypatch, capsys):
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    monkeypatch.setattr(trials, "run", functools.partial(trials.run, time=16))
    model, ids = random_model(n_kv_heads=2, experts=4), torch.randint(257, (1, 12))
    before = torch.get_rng_state()
    with pretending("H100"):
        trials.try_gpu_paths(model.config, CPU, BF16)
        assert hardware.features(CPU) == DEVICES["H100"]._replace(varlen=not said)
        with torch.autocast("cpu", BF16):
            assert model(ids, ids, lengths=(5, 7)).isfinite().all()
    warning = capsys.readouterr().err
    assert said in warning and ("varlen" in warning) == bool(said) and torch.equal(before, torch.get_rng_state())


@pytest.mark.full
def test_the_softmax_compiled_by_inductor_matches_its_plain_twin(capsys):
    hidden, head = torch.randn(1, 70, 16, requires_grad=True), torch.randn(257, 16, requires_grad=True)
    targets, results = torch.randint(257, (1, 70)), []
    for context in (pretending("H100"), fast.plain()):
        with context:
            loss = log_probs(hidden, head, targets, torch.ones(1, 70), Scoring(compiled=True))[0]
            results.append([loss, *torch.autograd.grad(loss, [hidden, head])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert compiling.for_any_rows.cache_info().currsize and "eagerly" not in capsys.readouterr().err
    compiling.for_any_rows.cache_clear()


def test_every_command_turns_cudnns_attention_off():
    torch.backends.cuda.enable_cudnn_sdp(True)
    hardware.choose_device("auto")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_without_python_h_auto_stays_eager_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: "nowhere")
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: "nowhere")
    monkeypatch.setitem(hardware._features, "cuda", DEVICES["H100"])
    assert not choose_compile(small(), torch.device("cuda"), 1e20, 1) and "Python.h" in capsys.readouterr().err
    with pytest.raises(UserError, match="Python.h"):
        choose_compile(small("train.compile=true"), CPU, 0, 1)


def test_on_mps_the_plan_counts_attention_weights(capsys):
    def micro_batch():
        train(small("data.seq_len=1024", "train.batch_size=2", "model.n_heads=16"), dry_run=True)
        return capsys.readouterr().out.split("micro-batch of ")[1][0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "total_memory", lambda device: 2**31)
        assert micro_batch() == "2"
        with pretending("MPS"):
            assert micro_batch() == "1"


def test_lora_keeps_frozen_matrices_in_the_compute_type_and_the_plan_knows(monkeypatch):
    train(small(), "base")
    settings = ["model.init_from=runs/base", "lora.rank=2"]
    config = resolve(small(*settings, "train.precision=bf16"))[0]
    blocks = make_model(config, Engine(config, Accelerator(**Engine.accelerator_options(config))).place).blocks
    assert {(p.requires_grad, p.dtype) for p in blocks.parameters() if p.ndim == 2} == {(False, BF16), (True, FP32)}
    half = train(small(*settings, "train.precision=bf16"))
    monkeypatch.setattr(Engine, "place", lambda self, block: block)
    monkeypatch.setattr(Engine, "shards_frozen_models", True)
    full = train(small(*settings, "train.precision=bf16"))
    frozen = sum(p.numel() for p in blocks.parameters() if p.dtype == BF16)
    assert half["final_loss"] == full["final_loss"]
    assert (full["planned_memory_mb"] - half["planned_memory_mb"]) * 2**20 == 2 * frozen


def test_every_file_follows_the_umask():
    before = os.umask(0o027)
    try:
        export(train(small(), "a")["folder"], Path("out"))
    finally:
        os.umask(before)
    files = [path for path in Path().rglob("[!.]*") if path.is_file()]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o640} and Path("out/model.safetensors") in files


@needs_whole_copy
@pytest.mark.slow
def test_scripts_gpu_writes_its_report():
    env = os.environ | {"PYTHON_EXEC": warm_python()}
    done = subprocess.run([ROOT / "scripts" / "gpu"], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = Path("gpu-report.md").read_text()
    assert report.count("times as fast") == report.count("the plan estimated") == 1 and report.count("passed") >= 5
    assert re.search(r"all, against .*\d\.\d\d", report) and re.search(r"varlen, documents +not on this device", report)


@needs_whole_copy
@pytest.mark.slow
def test_a_run_needs_none_of_the_optional_libraries():
    blocked = "import sys; sys.modules.update(datasets=None, wandb=None, peft=None)"
    code = f"{blocked}; import test_gpu, benchmarks.gpu; print(test_gpu.train(test_gpu.small())['status'])"
    output = python("-c", code, cold=True, env={"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])})
    assert output.split()[-1] == "finished"
