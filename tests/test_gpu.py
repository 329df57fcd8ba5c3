"""What scripts/gpu runs: on the GPU if there is one, and otherwise on the CPU. It needs no network and no conftest."""

import contextlib
import copy
import re
from importlib.util import find_spec

import pytest
import torch
from helpers import assert_same_run, column, random_model, small

from flatlm.common import hardware
from flatlm.common.hardware import DTYPES
from flatlm.layers import fast
from flatlm.models.sampling import Sampler
from flatlm.tokenizer import byte_tokenizer
from train import train

DEVICE = hardware.default_device()
PRECISION = hardware.precision(hardware.features(DEVICE))
HERE = ["train.device=auto", "train.precision=auto"]
TASK = ["data.path=builtin:arithmetic", "optim.lr=1e-3", "rollout.max_tokens=6", "rollout.temperature=1.5"]
TASK += ["rollout.rewards=[{function: regex, args: {pattern: e}}]", "train.max_steps=4", "train.micro_batch_size=2"]
needs_gpu = pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a GPU")


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    settings = ["train.max_steps=30", "model.n_kv_heads=1", f"log.out_dir={tmp_path_factory.mktemp('base')}"]
    return train(small(*settings))["folder"]


@pytest.mark.parametrize("switches", [{}, {"window": 7, "logit_softcap": 5.0}], ids=["standard", "window and cap"])
@pytest.mark.parametrize("lengths", [None, (5, 19, 24)], ids=["rows", "documents"])
def test_fast_paths_match_their_plain_twins_in_fp32_on_the_cpu(lengths, switches):
    def gradient(device, precision, is_plain):
        model, ids = random_model(n_kv_heads=2, **switches).to(device), torch.arange(48, device=device).view(2, 24)
        half = contextlib.nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])
        with half, fast.plain(is_plain):
            loss = model(ids, ids + 1, torch.ones(2, 24, device=device), lengths=lengths)
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))]).cpu()

    expected = gradient(torch.device("cpu"), "fp32", is_plain=True)
    for precision in dict.fromkeys(["fp32", PRECISION]):
        error = (gradient(DEVICE, precision, is_plain=False) - expected).norm() / expected.norm()
        assert error < (1e-4 if precision == "fp32" else 0.05), precision


@needs_gpu
@pytest.mark.parametrize(
    "extra",
    [
        "train.precision=fp32",
        "train.precision=fp16",
        "train.precision=auto",
        "train.compile=true",
        "train.compile=true model.window=8 model.window_pattern=SL",
        "train.compile=true model.experts=4",
        "train.compile=true train.compile_mode=reduce-overhead train.micro_batch_size=2",
    ],
)
def test_a_gpu_follows_the_cpu(extra, capsys):
    if "compile" in extra and hardware.missing_for_compile(DEVICE):
        pytest.skip(f"needs {hardware.missing_for_compile(DEVICE)}")
    settings = [f"data.document_attention={'overhead' not in extra}", "optim.lr=1e-3", "model.n_kv_heads=1"]
    settings += [setting for setting in extra.split() if setting.startswith("model.")]
    train(small(*settings), "cpu")
    train(small(*settings, *HERE, *extra.split()), "gpu")
    assert column("runs/gpu", "loss") == pytest.approx(column("runs/cpu", "loss"), rel=0.02)
    assert not re.findall(".*(?:kernel is off|goes on eagerly|cannot be captured).*", capsys.readouterr().err)


@needs_gpu  # other files hold this on a CPU
@pytest.mark.parametrize(
    "objective", ["pretrain", "sft", "dpo", "grpo", "online_grpo", "online_dpo", "sft lora.rank=2"]
)
def test_every_objective_trains_and_resumes_exactly(base, objective):
    if "lora" in objective and not find_spec("peft"):
        pytest.skip("needs peft")
    settings = [f"model.init_from={base}", *f"objective={objective}".split(), *TASK, *HERE, "train.deterministic=true"]
    train(small(*settings), "straight")
    for stop in (2, 9):
        train(small(*settings, f"train.stop_after_step={stop}"), "broken", resume=True)
    assert_same_run("runs/straight", "runs/broken")
    assert max(column("runs/straight", "grad_norm")) > 0


def test_generation_gives_the_likeliest_tokens_of_the_plain_model_on_the_cpu():
    model, prompts = random_model(n_kv_heads=2, window=6, window_pattern="SL"), [[100], list(b"def f(")]
    sampler = Sampler(copy.deepcopy(model).to(DEVICE), model.config, byte_tokenizer(), DEVICE, temperature=0)
    answers = [ids for ids, _ in sampler.complete(prompts, 12, [0, 1])]
    for prompt, answer in zip(prompts, answers, strict=True):
        with fast.plain():  # and with no KV cache
            logits = model(torch.tensor([prompt + answer[:-1]]))[0, len(prompt) - 1 :]
        assert answer == logits.argmax(-1).tolist() and len(set(answer)) > 3
