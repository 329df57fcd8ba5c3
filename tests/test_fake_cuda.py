"""A step of every shipped config on fake tensors, which have no values: whatever would read the device raises.

Fake `cuda` tensors also get CUDA's autocast rules and its checks that tensors lie on one device. Without a GPU autograd
refuses to run them backward, so that half runs on fake CPU tensors, along the same paths.
"""

import contextlib
import ctypes
import dataclasses
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT
from test_devices import DEVICES
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode, unset_fake_temporarily

from config_io import load_config
from data import pack, stack
from flatlm.common import hardware
from flatlm.common.hardware import DTYPES
from flatlm.dataset.examples import Example, Sequence, flatten
from flatlm.layers import masks
from flatlm.layers.aux_losses import AuxLosses
from flatlm.models.building import new_model
from flatlm.tokenizer import byte_tokenizer
from loss import NextToken, objective_class
from model import relu_squared

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs libc10.so")
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
CONFIGS = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml"))
SIZES = {"d_model": 64, "n_heads": 4, "head_dim": None, "d_mlp": 128, "vocab_size": 257, "max_positions": 24}


@contextlib.contextmanager
def cuda_device_guard():
    """Indexing asks for CUDA's device guard, which a CPU build lacks. The meta device's does nothing, and stands in."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 21).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    cuda, meta = int(torch.autograd.DeviceType.CUDA), int(torch.autograd.DeviceType.Meta)
    before, guards[cuda] = guards[cuda], guards[cuda] or guards[meta]
    try:
        yield
    finally:
        guards[cuda] = before


@contextlib.contextmanager
def faking(gpu, device):
    real_pack, dtype = masks.pack, DTYPES[hardware.precision(DEVICES[gpu])]

    def pack_with_real_offsets(lengths, rows, device):
        """What stays on the host may be read."""
        with unset_fake_temporarily():
            offsets = real_pack(lengths, rows, CPU).host_offsets.numpy()
        return real_pack(lengths, rows, device)._replace(host_offsets=SimpleNamespace(numpy=lambda: offsets))

    with pytest.MonkeyPatch.context() as patch, cuda_device_guard(), FakeTensorMode():
        patch.setitem(hardware._features, device.type, DEVICES[gpu])
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)  # so that `send` pins no memory
        patch.setattr(masks, "pack", pack_with_real_offsets)
        patch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        patch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
        with torch.autocast(device.type, dtype):
            yield


class Distilling(NextToken):
    """Scores logits with a function, as distillation does, without a teacher to load."""

    def loss(self, batch):
        options = {"lengths": batch.lengths, "count": batch.count, "score": lambda logits, _: logits.logsumexp(1)}
        weights = batch.real.float() if self.device == CPU else None  # given these, the head runs autograd at once
        return self.model(batch.ids, batch.targets, weights, **options).sum(), {}


def host_batch(config):
    if config.form in ("text", None):
        return stack([Example(np.arange(25))] * 2, 24, 9 if config.data.document_attention else None)
    answers = [[Sequence([1, 2, 3, *ids], [False] * 3 + [True] * len(ids))] for ids in ([4, 5], [6, 7, 8])]
    return pack([Example(*flatten(answers), {"rewards": [0.0, 1.0]})] * 2)


def step(name, gpu, device, *settings):
    """An online objective is stood in for by the offline one whose loss it has."""
    config = load_config(name, list(settings))
    shape = config.model
    sizes = SIZES | {"n_layers": 1 + bool(shape.named_layers), "n_kv_heads": shape.n_kv_heads and 2}
    config.model = dataclasses.replace(shape, **sizes, window=shape.window and 8)
    offline = config.objective.removeprefix("online_")
    kind = Distilling if offline == "distill" else NextToken
    if offline in ("dpo", "grpo"):
        kind = objective_class(load_config(offline))
    batch, tokenizer = host_batch(config), byte_tokenizer()
    with faking(gpu, device):
        with device:
            model = new_model(config.model).train()
        batch = batch.map(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device=device))
        called = AuxLosses(model, model.blocks)
        with called.collecting(batch) as layers:
            loss = kind(config, tokenizer, called, model, device).loss(batch)[0] + layers.aux_loss
        called.after_step([layers.metrics], loss.detach(), lambda total: total)
        assert loss.device == device and loss.dtype == torch.float32 and loss.requires_grad
        if device == CPU:
            loss.backward()
            assert all(p.grad is not None for p in model.parameters())


@pytest.mark.parametrize(
    "name", [n if n in ("25m", "grpo") else pytest.param(n, marks=pytest.mark.slow) for n in CONFIGS]
)
def test_each_shipped_config_takes_a_step_on_an_h100_without_reading_it(name):
    step(name, "H100", CUDA)
    step(name, "H100", CPU)


@pytest.mark.in_ci("25m")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["25m", "speedrun", "sft", "dpo"])
def test_and_on_a_t4(name):
    step(name, "T4", CUDA)
    step(name, "T4", CPU)


def test_experts_take_relu_squared_which_cudas_autocast_would_widen():
    step("moe", "H100", CUDA, "model.activation=relu2", "model.args={bias_rate: 0.01}", "data.document_attention=true")
    with faking("H100", CUDA):
        half = torch.empty(3, dtype=torch.bfloat16, device=CUDA)
        assert half.square().dtype == torch.float32 and relu_squared(half).dtype == torch.bfloat16


def test_a_read_of_the_device_would_be_seen():
    Path("mine.py").write_text("from model import MLP\nclass Reads(MLP):\n    def forward(self, x): x.sum().item()\n")
    with pytest.raises(DataDependentOutputException):
        step("tiny", "H100", CUDA, "model.mlp=mine.py:Reads")
