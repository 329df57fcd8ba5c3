"""The model and each of its fast paths, against plain references."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import random_model
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from flatlm.common import hardware
from flatlm.common.hardware import Features
from flatlm.layers import fast, masks
from flatlm.layers import head as head_module
from flatlm.layers.head import IGNORE, Scoring, log_probs
from flatlm.layers.kernels import cpu
from flatlm.layers.kv_cache import KVCache
from flatlm.layers.masks import Visible
from flatlm.models.flops import flops_per_token
from model import attention, sinusoids

CPU = torch.device("cpu")
SWITCHES = st.fixed_dictionaries(
    {
        "positions": st.sampled_from(["learned", "sinusoidal", "rotary"]),
        "norm": st.sampled_from(["layernorm", "rmsnorm"]),
        "activation": st.sampled_from(["gelu", "swiglu", "relu2"]),
        "attention": st.sampled_from(["standard", "scored"]),
        "n_kv_heads": st.sampled_from([1, 2, 4]),
        "window": st.sampled_from([None, 1, 5]),
        "window_pattern": st.sampled_from([None, "SL"]),
        "logit_softcap": st.sampled_from([None, 1.5]),
        **dict.fromkeys(["qk_norm", "bias", "tie_embeddings", "activation_checkpointing"], st.booleans()),
    }
)


def close(a, b, tolerance=1e-4):
    torch.testing.assert_close(a, b, rtol=0, atol=tolerance * float(b.detach().abs().max()))


@settings(max_examples=25)
@given(SWITCHES, st.integers(1, 11))
def test_a_sequence_gives_the_same_logits_padded_packed_or_cached(switches, cut):
    model, ids = random_model(**switches), torch.randint(257, (2, 12))
    alone = model(ids[:, cut:])
    close(model(ids, lengths=(cut, 12 - cut) * 2)[:, cut:], alone)
    close(model(ids)[:, :cut], model(ids[:, :cut]))
    with torch.no_grad():
        close(model(ids, cache=KVCache(12, (torch.arange(12) >= cut).expand(2, 12)))[:, cut:], alone)
        cache = KVCache(12)
        close(torch.cat([model(ids[:, :cut], cache=cache), model(ids[:, cut:], cache=cache)], 1), model(ids))


@settings(max_examples=25)
@given(SWITCHES, st.sampled_from([0.0, 0.2]))
def test_fast_loss_and_gradients_match_cross_entropy_on_plain_logits(switches, smoothing):
    model, ids, weights = random_model(**switches), torch.randint(257, (2, 12)), torch.randn(2, 12)
    targets = torch.randint(257, (2, 12)).masked_fill(ids < 60, IGNORE)

    def gradient(loss):
        return torch.cat(
            [loss.detach()[None], *(g.flatten() for g in torch.autograd.grad(loss, list(model.parameters())))]
        )

    with fast.plain():
        losses = F.cross_entropy(model(ids).transpose(1, 2), targets, reduction="none", label_smoothing=smoothing)
        expected = gradient(-(losses * weights).sum())
    close(gradient(model(ids, targets, weights, smoothing=smoothing)), expected)
    close(gradient((model(ids, targets, smoothing=smoothing) * weights).sum()), expected)


@pytest.fixture(params=[False, True], ids=["default", "onednn"])
def matmul_library(request, monkeypatch):
    if request.param and not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(cpu, "ONEDNN", request.param)


class Recorder(TorchDispatchMode):
    """Notes each operator that gives a tensor: its name, and that tensor's shape and type."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.calls.append((operation.overloadpacket.__name__, result.shape, result.dtype))
        return result

    def largest(self, dtype=None):
        return max(shape.numel() for _, shape, kind in self.calls if dtype in (None, kind))

    def matmuls(self):
        return [shape for name, shape, _ in self.calls if name in ("mm", "addmm", "_linear_pointwise")]


@pytest.fixture(params=["cpu", "cuda"])
def either_head(request, monkeypatch):
    """A CPU's head finds the scored tokens on the host. A GPU's relies on `count`, and pads the vocabulary."""
    monkeypatch.setitem(hardware._features, "cpu", Features(request.param))


@pytest.mark.parametrize("weighted", [False, True])
def test_the_head_over_several_chunks_never_makes_whole_logits(weighted, either_head, matmul_library, monkeypatch):
    monkeypatch.setattr(head_module, "logits_at_once", lambda device: 256 * 2560)
    hidden, head = torch.randn(1, 700, 256, requires_grad=True), (torch.randn(2560, 256) / 8).requires_grad_()
    targets = torch.randint(2560, (1, 700)).masked_fill(torch.arange(700) % 9 == 0, IGNORE)
    kept = []
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t)
    with Recorder() as seen, keeping:
        loss = log_probs(hidden, head, targets, torch.ones(1, 700) if weighted else None, Scoring())[0].sum()
        gradients = torch.autograd.grad(loss, [hidden, head])
    assert seen.largest() == 256 * 2560 and max(kept) <= head.numel()
    expected = -F.cross_entropy(F.linear(hidden, head)[0], targets[0], reduction="sum")
    close(loss, expected)
    for found, wanted in zip(gradients, torch.autograd.grad(expected, [hidden, head]), strict=True):
        close(found, wanted)


@pytest.mark.parametrize("options", [{}, {"entropy": True}, {"score": lambda z, t: z.logsumexp(1) + t}])
def test_the_head_scores_only_trained_tokens(options, either_head):
    model, ids = random_model(vocab_size=320), torch.randint(257, (2, 20))
    targets = ids.roll(1).masked_fill(torch.arange(20) % 4 != 1, IGNORE)
    with Recorder() as seen:
        found = model(ids, targets, count=10, **options)
    assert [shape.numel() for shape in seen.matmuls() if 320 in shape] == [10 * 320]
    torch.testing.assert_close(found, model(ids, targets, **options))
    torch.testing.assert_close(found, model(ids, targets, count=13, **options))


def test_a_count_that_would_drop_targets_is_an_error(monkeypatch):
    monkeypatch.setitem(hardware._features, "cpu", Features("cuda"))
    ids = torch.randint(257, (1, 9))
    with pytest.raises(RuntimeError, match="more targets"):
        random_model()(ids, ids, count=8)


@pytest.mark.parametrize("cap", [None, 15.0])
def test_in_half_precision_the_head_makes_no_fp32_copy_of_its_logits(cap, monkeypatch):
    monkeypatch.setitem(hardware._features, "cpu", Features("cuda"))
    hidden, head = torch.randn(1, 128, 4, requires_grad=True), torch.randn(640, 4, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16), Recorder() as seen:
        logp, _ = log_probs(hidden, head, torch.randint(640, (1, 128)), None, Scoring(entropy=True, cap=cap))
        logp.sum().backward()
    assert seen.largest(torch.bfloat16) == 128 * 640 and seen.largest(torch.float32) == head.numel()


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_the_soft_cap_comes_before_the_temperature_on_every_path(temperature, either_head):
    model, uncapped, ids = random_model(logit_softcap=0.7), random_model(), torch.randint(257, (2, 9))
    logits = 0.7 * torch.tanh(uncapped(ids) / 0.7) / temperature
    expected = torch.distributions.Categorical(logits=logits)
    logp, entropy = model(ids, ids, temperature=temperature, entropy=True)
    close(model(ids, temperature=temperature), logits)
    close(model(ids, ids, temperature=temperature, score=lambda z, _: z.amax(1)), logits.amax(2))
    close(logp, expected.log_prob(ids))
    close(entropy, expected.entropy())
    logp.sum().backward()
    expected.log_prob(ids).sum().backward()
    for ours, theirs in zip(model.parameters(), uncapped.parameters(), strict=True):
        close(ours.grad, theirs.grad)


@pytest.mark.parametrize("rows, inward, outward", [(5, 256, 300), (5, 300, 256), (600, 48, 80)])
def test_linear_and_its_gradients_match_torch(rows, inward, outward, matmul_library):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, rows, inward), (outward, inward), (outward,))]
    assert cpu.is_large_fp32(*inputs[:2])
    outputs = [linear(*inputs).sin().sum() for linear in (cpu.linear, F.linear)]
    for found, wanted in zip(*(torch.autograd.grad(x, inputs) for x in outputs), strict=True):
        close(found, wanted)


def test_learned_weights_get_their_gradient_and_entropies_come_with_a_weighted_sum():
    model, ids, weights = random_model(), torch.randint(257, (2, 9)), torch.randn(2, 9, requires_grad=True)
    logp, entropy = model(ids, ids, entropy=True)
    close(torch.autograd.grad(model(ids, ids, weights), weights)[0], logp)
    close(model(ids, ids, weights.detach(), entropy=True)[1], entropy)


@pytest.mark.parametrize("sharpness, vocab", list(itertools.product([0.1, 3, 100], [5, 1024, 2500])))
@pytest.mark.parametrize("guesses_right", [False, True])
def test_the_head_is_exact_for_flat_sure_and_hopeless_predictions(sharpness, vocab, guesses_right, either_head):
    torch.manual_seed(vocab)
    hidden, head = (sharpness * torch.randn(1, 20, 8)).requires_grad_(), torch.randn(vocab, 8, requires_grad=True)
    logits = F.linear(hidden.double(), head.double())
    targets = logits.argmax(-1) if guesses_right else torch.randint(vocab, (1, 20))
    expected = torch.distributions.Categorical(logits=logits)
    logp, entropy = log_probs(hidden, head, targets, None, Scoring(entropy=True))
    found = [logp, entropy, *torch.autograd.grad(logp.sum(), [hidden, head])]
    wanted = [expected.log_prob(targets), expected.entropy()]
    wanted += torch.autograd.grad(wanted[0].sum(), [hidden, head])
    rounding = 1e-5 * max(1, sharpness)  # of the logits
    for a, b, size in zip(found, wanted, [1, 1, 1, max(1, sharpness)], strict=True):
        torch.testing.assert_close(a, b.float(), rtol=10 * rounding, atol=2 * rounding * size)


@pytest.mark.parametrize("sharpness", [0.3, 1, 3])
def test_the_head_in_bf16_is_no_further_from_fp32_than_plain_autocast_is(sharpness, either_head):
    torch.manual_seed(0)
    hidden, head = (sharpness * torch.randn(1, 200, 16)).requires_grad_(), torch.randn(1500, 16, requires_grad=True)
    targets = torch.distributions.Categorical(logits=F.linear(hidden, head)).sample()

    def results(is_plain, in_bf16):
        with fast.plain(is_plain), torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
            logp, entropy = log_probs(hidden, head, targets, None, Scoring(entropy=True))
        return logp, entropy, *torch.autograd.grad(logp.sum(), [hidden, head])

    for exact, plain, quick in zip(results(True, False), results(True, True), results(False, True), strict=True):
        assert (quick - exact).norm() < 1.3 * (plain - exact).norm()


@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("threads, outputs", [(2, 300), (2, 301), (4, 900)])
@pytest.mark.parametrize("is_amd", [False, True])
@torch.no_grad()
def test_a_product_of_few_rows_matches_torchs(is_amd, threads, outputs, rows, monkeypatch):
    monkeypatch.setattr(cpu, "AMD", is_amd)
    monkeypatch.setattr(cpu, "FEW_ROWS", cpu.AMD_ROWS)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    inputs = [torch.randn(shape) for shape in ((rows, 2, 256), (outputs, 256), (outputs,))]
    with Recorder() as seen:
        found = cpu.linear(*inputs)
    assert torch.Size([outputs, 2 * rows]) in [shape for _, shape, _ in seen.calls]  # the weight went first
    close(found, F.linear(*inputs))


def written_out(q, k, v, window):
    """One sequence's attention, with the mask from its definition."""
    distance = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])
    mask = (distance >= 0) & (distance < (window or math.inf))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def assert_same_with_gradients(found, expected, inputs):
    pairs = [(y, torch.autograd.grad(y.sin().sum(), inputs)) for y in (found, expected)]
    torch.testing.assert_close(*pairs, atol=1e-4, rtol=0)


WINDOWS = st.none() | st.integers(1, 200)


@given(st.integers(65, 256), st.integers(1, 3), WINDOWS)
def test_attention_in_blocks_matches_torchs(time, rows, window):
    qkv = [torch.randn(rows, time, 2, 8).transpose(1, 2).requires_grad_() for _ in range(3)]
    found = attention(*qkv, Visible(window))
    assert found.grad_fn.name() == "CausalAttentionBackward"
    assert_same_with_gradients(found, written_out(*qkv, window), qkv)


@given(st.integers(1, 400), st.sampled_from([0, 0, 3, 150]), WINDOWS, st.booleans())
def test_a_window_hides_what_its_definition_hides(queries, earlier, window, is_plain):
    q = torch.randn(2, 2, queries, 4, requires_grad=True)
    k, v = (torch.randn(2, 1, earlier + queries, 4, requires_grad=True) for _ in range(2))
    with fast.plain(is_plain):
        assert_same_with_gradients(attention(q, k, v, Visible(window)), written_out(q, k, v, window), (q, k, v))


@given(st.lists(st.integers(1, 150), min_size=1, max_size=3), st.integers(0, 100), WINDOWS, st.booleans())
def test_answers_after_a_shared_prompt_attend_as_whole_sequences_do(answers, prompt, window, is_plain):
    lengths, own = [prompt + n for n in answers], [prompt + answers[0], *answers[1:]]
    documents = masks.pack(masks.shared_layout(lengths, own, CPU), 1, CPU)
    q, k, v = (torch.randn(1, 2, sum(own), 4, requires_grad=True) for _ in range(3))
    expected = []
    for count, length, end in zip(own, lengths, itertools.accumulate(own), strict=True):
        mine = torch.arange(end - count, end)
        seen = torch.cat([torch.arange(length - count), mine])
        expected.append(written_out(q[:, :, mine], k[:, :, seen], v[:, :, seen], window))
        assert documents.positions[0, mine].tolist() == list(range(length - count, length))
    with fast.plain(is_plain):
        assert_same_with_gradients(attention(q, k, v, Visible(window, documents)), torch.cat(expected, 2), (q, k, v))


def test_the_pattern_gives_each_block_its_window():
    def reach(pattern):
        model = random_model(n_layers=3, window=3, window_pattern=pattern)
        model(torch.arange(20)[None])[0, -1].sum().backward()
        return int(model.embedding.weight.grad.any(1).sum())

    assert (reach(None), reach("SSSL"), reach("SL")) == (7, 7, 20)  # each short block looks two tokens further back


@pytest.mark.parametrize("lengths", [None, (1024, 1024)], ids=["rows", "documents"])
def test_under_a_window_work_and_memory_follow_the_window_and_not_the_row(lengths, monkeypatch):
    pairs, sdpa = [], F.scaled_dot_product_attention

    def counting(q, k, *others, **options):
        pairs.append(q.shape[2] * k.shape[2])
        return sdpa(q, k, *others, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", counting)
    model = random_model(n_layers=1, d_model=8, n_heads=1, vocab_size=8, window=128)
    with Recorder() as seen:
        model(torch.randint(8, (1, 2048)), lengths=lengths).sum().backward()
    assert 0 < sum(pairs) <= 2048 * 1.5 * 128 and seen.largest() == 2048 * 32  # the MLP's hidden units


@pytest.mark.parametrize("window", [None, 8])
def test_the_stated_flops_are_those_that_torch_counts(window):
    model, ids = random_model(window=window), torch.randint(257, (1, 32))
    with fast.plain(), FlopCounterMode(display=False) as counter:
        model(ids, ids).sum().backward()
    by_operator = counter.get_flop_counts()["Global"]
    seen = masks.band(32, 32, window, CPU).sum().item() / 32**2  # the plain form also computes the hidden scores
    needed = by_operator[torch.ops.aten.mm] + seen * by_operator[torch.ops.aten.bmm]
    assert 32 * flops_per_token(model.config) == pytest.approx(needed, rel=0.005)


def test_a_part_of_a_row_gets_its_own_positions_and_the_whole_rows_documents():
    positions, [visible] = masks.locate(torch.zeros(1, 4), (5, 3), None, [None], row_part=(1, 2))
    assert positions.tolist() == [[4, 0, 1, 2]] and visible.documents.key_offsets.tolist() == [0, 5, 8]


@pytest.mark.parametrize("time", [40, 200])
def test_attention_in_blocks_is_about_as_precise_in_bf16_as_torchs(time):
    def results(attend, dtype):
        inputs = [x.to(dtype).requires_grad_() for x in qkv]
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            assert cpu.is_short_causal(*inputs[:2]) or dtype == torch.float64
            y = attend(*inputs)
        return torch.stack([y, *torch.autograd.grad(y, inputs, grad.to(dtype))]).double()

    *qkv, grad = torch.randn(4, 2, 2, time, 32).bfloat16()
    torchs = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    exact = results(torchs, torch.float64)
    in_blocks = functools.partial(attention, visible=Visible())
    ours, theirs = (results(attend, torch.bfloat16) - exact for attend in (in_blocks, torchs))
    assert (ours.flatten(1).norm(dim=1) < 3 * theirs.flatten(1).norm(dim=1)).all()


def test_entropy_is_that_of_the_tempered_distribution():
    model, ids = random_model(), torch.randint(257, (2, 9))
    _, entropy = model(ids, ids, temperature=0.5, entropy=True)
    close(entropy, torch.distributions.Categorical(logits=model(ids) / 0.5).entropy())


def test_small_fp16_gradients_are_not_flushed_to_zero():
    hidden, head, targets = torch.randn(1, 8, 8, requires_grad=True), torch.randn(50, 8), torch.randint(50, (1, 8))
    with torch.autocast("cpu", torch.float16):
        loss, _ = log_probs(hidden, head, targets, torch.ones(1, 8), Scoring())
    expected = -F.cross_entropy(F.linear(hidden, head)[0], targets[0], reduction="sum")
    close(torch.autograd.grad(loss / 1e9, hidden)[0], torch.autograd.grad(expected / 1e9, hidden)[0], 1e-2)


def test_the_heads_fp16_gradient_survives_a_sum_over_many_rows():
    hidden, head = torch.randn(1, 8192, 4) + 30, torch.zeros(5, 4, requires_grad=True)
    targets = torch.zeros(1, 8192, dtype=torch.long)
    with torch.autocast("cpu", torch.float16):
        loss, _ = log_probs(hidden, head, targets, torch.ones(1, 8192), Scoring())
    expected = -F.cross_entropy(F.linear(hidden, head)[0], targets[0], reduction="sum")
    close(torch.autograd.grad(loss, head)[0], torch.autograd.grad(expected, head)[0], 1e-2)


def test_sinusoids_follow_the_paper():
    table = sinusoids(torch.arange(9), 6)
    assert table[7, 2:4].tolist() == pytest.approx([f(7 / 10000 ** (2 / 6)) for f in (math.sin, math.cos)], abs=1e-6)


def test_scored_attention_follows_its_definition_and_starts_as_ordinary():
    layer, (q, k, v) = random_model(attention="scored").blocks[0].attention, torch.randn(3, 1, 4, 6, 8)
    logits = torch.full((4, 6, 6), -math.inf)
    for h, i, j in torch.ones(4, 6, 6).tril().nonzero().tolist():
        logits[h, i, j] = (
            layer.novelty * (q[0, h, i] @ k[0, h, j]) / 8**0.5
            + layer.retention * (layer.direction.view(4, 8)[h] @ v[0, h, j])
            + layer.payoff * (q[0, h, i] @ v[0, h, j]) / 8**0.5
            - layer.decay * (i - j)
            - layer.fatigue * (max(0, F.cosine_similarity(k[0, h, j], k[0, h, j - 1], dim=0)) if j else 0)
        )[0]
    close(layer.attend(q, k, v, Visible()), logits.softmax(-1) @ v)
    fresh = type(layer)(layer.config)
    close(fresh.attend(q, k, v, Visible()), F.scaled_dot_product_attention(q, k, v, is_causal=True))
