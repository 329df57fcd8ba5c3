"""The decoder against a plain reference: one row at a time, and the whole row read again for every token."""

import functools
import random
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from helpers import random_model
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flatlm.layers import fast
from flatlm.layers.kernels import cpu
from flatlm.layers.kv_cache import KVCache, SlotCache
from flatlm.models import batching
from flatlm.models.probe import Recorder
from flatlm.models.sampling import Sampler
from flatlm.tokenizer import byte_tokenizer

CPU = torch.device("cpu")
STOPS = set(range(20))
SWITCHES = {
    "rotary": {"n_heads": 4, "n_kv_heads": 2},
    "learned": {"positions": "learned"},
    "windows": {"window": 5, "window_pattern": "SL"},
}
MODELS = {name: random_model(**switches) for name, switches in SWITCHES.items()}


def sampler(model=MODELS["rotary"], stops=STOPS, shapes=None, **options):
    """`shapes` collects those of the forward passes."""
    tokenizer = byte_tokenizer()
    tokenizer.stop_ids = set(stops)

    def forward(ids, **arguments):
        shapes.append(tuple(ids.shape))
        return model(ids, **arguments)

    return Sampler(model if shapes is None else forward, model.config, tokenizer, CPU, **options)


@torch.no_grad()
def reference(model, prompt, max_tokens, generator, temperature=1.0):
    context = model.config.context
    seen, ids, logps = prompt[-context:], [], []
    while len(ids) < max_tokens and not (ids and ids[-1] in STOPS):
        seen = seen[-(context // 2) :] if len(seen) > context else seen
        logp = (model(torch.tensor([seen]))[0, -1] / temperature).log_softmax(-1)
        cumulative = logp.exp().cumsum(0)
        ids.append(int((cumulative < (1 - generator.random(dtype=np.float32)) * cumulative[-1]).sum()))
        logps.append(float(logp[ids[-1]]))
        seen = [*seen, ids[-1]]
    return ids, pytest.approx(logps, abs=1e-4)


def some_prompts(seed, count, longest):
    rng = random.Random(seed)
    distinct = [rng.choices(range(257), k=rng.choice([1, 2, rng.randint(1, longest)])) for _ in range(count)]
    return [prompt for prompt in distinct for _ in range(rng.choice([1, 3]))]


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=6)
@given(seed=st.integers(0, 999), slots=st.integers(1, 5), way=st.sampled_from(["slots", "slots", "padded", "uncached"]))
def test_an_answer_depends_on_its_prompt_and_seed_alone(name, seed, slots, way):
    model, prompts = MODELS[name], some_prompts(seed, 4, longest=40)  # some outgrow the context of 32
    seeds = [(seed, row) for row in range(len(prompts))]
    with fast.plain(way == "padded"):
        found = sampler(model, temperature=0.7, slots=slots, use_cache=way != "uncached").complete(prompts, 20, seeds)
    generators = map(np.random.default_rng, seeds)
    assert found == [reference(model, p, 20, g, 0.7) for p, g in zip(prompts, generators, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=5)
@given(seed=st.integers(0, 999), slots=st.integers(1, 4), plain=st.booleans())
def test_later_turns_go_on_from_what_was_sampled_and_appended(name, seed, slots, plain):
    assert_episodes_are_right(MODELS[name], seed, slots, plain)


def assert_episodes_are_right(model, seed, slots, plain):
    prompts = some_prompts(seed, 3, longest=6)
    turns = [[] for _ in prompts]

    def result(row):
        return [100 + row] * (1 + (row + len(turns[row])) % 4)

    def used(row):
        return sum(len(ids) + len(appended) for ids, _, appended in turns[row])

    def respond(row, ids, logps):
        appended = result(row)
        turns[row].append((ids, logps, appended))
        return (lambda: appended) if used(row) < 26 and len(turns[row]) < 4 else None

    with fast.plain(plain):
        sampler(model, slots=slots).episodes(prompts, 26, range(len(prompts)), respond)
    assert all(turns)
    for row, prompt in enumerate(prompts):
        seen, generator = list(prompt), np.random.default_rng(row)
        for ids, logps, appended in turns[row]:
            assert (ids, logps) == reference(model, seen, 26 + len(prompt) - len(seen), generator)
            seen += ids + appended
            [generator] = generator.spawn(1)


def test_a_prompt_is_read_once_for_its_group_and_a_finished_rows_slot_is_used_again():
    shapes, prompts = [], [[50] * 9] * 6 + [[60] * 12] * 6
    completions = sampler(shapes=shapes, slots=4).complete(prompts, 20, range(12))
    assert [shape for shape in shapes if shape[1] > 1] == [(1, 8), (1, 11)]
    rows = [count for count, time in shapes if time == 1]
    assert rows == sorted(rows, reverse=True) and rows[0] == 4 > rows[-1]
    assert len({len(ids) for ids, _ in completions}) > 3


@pytest.mark.parametrize("threads", [1, 2])
def test_a_single_prompt_takes_the_kernels_for_one_row_and_gets_the_same_tokens(threads, monkeypatch):
    monkeypatch.setattr(cpu, "FEW_ROWS", cpu.AMD_ROWS)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    model = random_model(n_layers=1, d_model=256, bias=True, norm_eps=0.01).requires_grad_(False)
    decoder = sampler(model)
    decoder.probe()
    with Recorder() as recorder:
        found = decoder.complete([[5] * 29], 6, [0])  # It outgrows the context.
    assert ("bmm" in {call[0] for call in recorder.calls}) == (threads == 2)
    with fast.plain():
        assert found == [reference(model, [5] * 29, 6, np.random.default_rng(0))]


def test_a_later_turn_reads_only_what_is_new():
    shapes, replies = [], [None, lambda: [70] * 5]
    sampler(stops=range(257), shapes=shapes).episodes([[50] * 9], 20, [0], lambda *_: replies.pop())
    assert [time for _, time in shapes if time > 1] == [8, 5]


def test_an_episode_that_fills_the_context_can_wait_beside_others():
    lengths = []

    def respond(row, ids, logps):
        lengths.append(len(ids))
        return list  # which gives nothing to append

    sampler(MODELS["learned"], stops=[], slides=False).episodes([[1] * 30, [2], [3]], 9, range(3), respond)
    assert lengths == [3, 9, 9]


def test_long_prompts_are_read_in_several_passes(monkeypatch):
    prompts, shapes = [[row] * (5 + row) for row in range(6)], []
    expected = sampler(temperature=0).complete(prompts, 4, range(6))
    monkeypatch.setattr(batching, "PREFILL_TOKENS", 20)
    assert sampler(temperature=0, shapes=shapes).complete(prompts, 4, range(6)) == expected
    assert max(rows * time for rows, time in shapes) <= 20


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        names = ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__")
        self.count += function.__name__ in names
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("plain", [False, True])
def test_the_device_is_read_at_most_ten_times_in_64_tokens(plain):
    decoder = sampler(random_model(max_positions=128), stops=[], top_k=9)
    with fast.plain(plain):
        assert decoder.way == ("padded" if plain else "slots")  # The probe reads a miniature, on the host.
    with fast.plain(plain), Reads() as reads:
        completions = decoder.complete([[1, 2, 3], [4]], 64, [0, 1])
    assert [len(ids) for ids, _ in completions] == [64, 64] and 0 < reads.count <= 10


def test_under_autocast_a_weight_is_cast_once_and_again_after_it_has_changed():
    model, casts = random_model(), []

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._to_copy.default and args[0] is model.blocks[0].mlp.down.weight:
                casts.append(function)
            return function(*args, **kwargs or {})

    decoder = sampler(model, stops=[])
    decoder.model = torch.autocast("cpu")(model.forward)  # as Accelerate prepares it
    with Casts():
        for _ in range(2):
            decoder.complete([[1, 2]], 9, [0])
    assert len(casts) == 2


def test_the_cache_of_a_layer_with_a_window_has_that_size():
    cache = SlotCache(3, 32, CPU)
    MODELS["windows"](torch.ones(3, 1, dtype=torch.long), cache=cache)
    assert [buffer.shape[2] for buffer in cache.buffers] == [5, 5, 32, 32]


def test_a_step_compiles_whole_and_once(monkeypatch):
    from torch._dynamo.testing import CompileCounter

    counter, real = CompileCounter(), torch.compile
    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", lambda step: real(step, backend=counter, fullgraph=True))
    model, prompts = MODELS["windows"], [[7] * n for n in (3, 9, 4, 6, 2)]
    found = sampler(model, slots=2, compile=True).complete(prompts, 20, range(5))
    assert found == [reference(model, prompt, 20, np.random.default_rng(row)) for row, prompt in enumerate(prompts)]
    assert counter.frame_count == 1


@pytest.mark.full
def test_a_step_that_inductor_compiled_writes_the_cache_in_place():
    torch._dynamo.reset()
    model, prompts = MODELS["windows"], [[7] * n for n in (3, 9, 4)]
    found = sampler(model, slots=2, compile=True).complete(prompts, 20, range(3))
    assert found == [reference(model, prompt, 20, np.random.default_rng(row)) for row, prompt in enumerate(prompts)]


def test_a_step_that_was_traced_once_can_be_replayed_on_the_same_tensors():
    """As a CUDA graph is: no Python runs, so all that changes between steps must lie in tensors that stay in place."""
    from torch.fx.experimental.proxy_tensor import make_fx

    decoder, traces = sampler(MODELS["windows"], slots=2), []

    def replay(ids, cache):
        if not traces:
            traces.append(make_fx(lambda: decoder.next_logits(ids, cache))())
        return traces[0]()

    def new_batch(slots, capacity, has_queue, is_plain):
        batch = batching.SlotBatch(decoder.forward, slots, capacity, CPU, has_queue)
        batch.step, batch.fixed_shapes = replay, True
        return batch

    decoder.new_batch = new_batch
    prompts = [[7] * n for n in (3, 9, 4, 6, 2)]
    expected = [reference(decoder.model, prompt, 20, np.random.default_rng(row)) for row, prompt in enumerate(prompts)]
    assert decoder.complete(prompts, 20, range(5)) == expected


class RecordedGraph(TorchDispatchMode):
    """Stands in for a CUDA graph on a CPU: a replay runs the same operators on the same tensors, and no Python."""

    def capture_begin(self, *_, **__):
        self.calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return None

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, args, kwargs or {}, function(*args, **kwargs or {})))
        return self.calls[-1][-1]

    def replay(self):
        for function, args, kwargs, outputs in self.calls:
            for kept, new in zip(tree_leaves(outputs), tree_leaves(function(*args, **kwargs)), strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["standard", "experiments/deltanet.py:Hybrid"])
def test_kept_graphs_are_captured_once_for_a_shape_and_follow_the_model_as_it_trains(attention, monkeypatch):
    graphs, model = [], random_model(attention=attention)
    for name in ("device", "stream", "Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graphs.append(RecordedGraph()) or graphs[-1])
    monkeypatch.setattr(batching.Graphed, "latest", {})
    kept, plain, graphed = batching.KeptGraphs(model, CPU), sampler(model, slots=2), sampler(model, slots=2)
    plain.model = graphed.model = torch.autocast("cpu")(model.forward)  # as Accelerate prepares it

    def new_batch(slots, capacity, has_queue, is_plain, replays=True):
        batch = batching.SlotBatch(plain.forward, slots, 32, CPU, has_queue)
        batch.fixed_shapes = True
        if replays:
            batch.step = batching.Graphed(batch.step, model, kept.lend(batch))
        return batch

    graphed.new_batch, plain.new_batch = new_batch, functools.partial(new_batch, replays=False)

    def graphs_after(*lengths):
        for p in model.parameters():
            p.data += 0.05 * torch.randn_like(p)
        asked = [[7] * length for length in lengths], 6, range(len(lengths))
        assert graphed.complete(*asked) == plain.complete(*asked)
        return len(graphs)

    assert [graphs_after(3, 9, 1), graphs_after(5, 2, 4), graphs_after(4), graphs_after(6, 6)] == [2, 2, 4, 4]
    assert len(graphs[1].calls) < len(graphs[0].calls)  # Only a first step casts the weights.
    model.blocks[0].branch_scale = 0.5
    assert graphs_after(3, 9) == 6
    model.norm.weight.data = 2 * model.norm.weight.data
    assert graphs_after(3, 9) == 8


def test_a_cuda_graph_that_cannot_be_captured_falls_back_and_says_so(capsys):
    step, cache = batching.Graphed(lambda ids, cache: ids + 1, random_model()), SlotCache(1, 4, CPU)
    assert [int(step(torch.tensor([n]), cache)) for n in (1, 2)] == [2, 3]
    assert capsys.readouterr().err.count("without a CUDA graph") == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_graphs_give_the_plain_tokens(capsys):
    decoder = sampler(random_model(max_positions=600, window=64, window_pattern="SL").cuda(), stops=[], temperature=0)
    decoder.device, decoder.slots = torch.device("cuda"), 2
    prompts = [[7] * n for n in (3, 250, 40)]
    found = decoder.complete(prompts, 30, range(3))
    with fast.plain():
        assert found == decoder.complete(prompts, 30, range(3))
    assert "without a CUDA graph" not in capsys.readouterr().err


def test_a_rank_without_prompts_runs_as_many_passes_as_the_others():
    busy, idle, votes = [], [], []
    sampler(shapes=busy, slots=2, any_rank=lambda flag: votes.append(flag) or flag).complete([[5, 6]] * 3, 9, range(3))
    assert sampler(shapes=idle, any_rank=lambda _: votes.pop(0)).complete([], 9, []) == []
    assert len(idle) == len(busy) > 2 and not votes


def test_a_row_can_be_ended_early_or_at_the_context_and_may_be_given_no_tokens():
    lengths = []
    for row in sampler(stops=[]).stream([[1]], 30, [0]):
        lengths.append(len(row.ids))
        row.done = len(row.ids) >= 4
    assert lengths == [2, 4]
    assert len(sampler(stops=[], slides=False).complete([[1] * 30], 20, [0])[0][0]) == 3
    assert sampler().complete([[1], [2, 3]], 0, [0, 1]) == [([], [])] * 2


@pytest.mark.parametrize("name", MODELS)
def test_padding_and_earlier_passes_do_not_change_a_rows_logits(name):
    model, ids = MODELS[name], torch.randint(257, (2, 12), generator=torch.Generator().manual_seed(0))
    cache = KVCache(12, real=torch.arange(6) >= torch.tensor([[0], [4]]))
    with torch.no_grad():
        logits = torch.cat([model(part, cache=cache) for part in ids.split([6, 1, 5], dim=1)], dim=1)
        torch.testing.assert_close(logits[:1], model(ids[:1]))
        torch.testing.assert_close(logits[1:, 4:], model(ids[1:, 4:]))


@pytest.mark.parametrize("top_k, top_p", [(0, 1.0), (5, 1.0), (0, 0.6), (8, 0.7)])
def test_sampling_matches_transformers_filters_and_skips_padded_ids(top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    real = 2 * torch.randn(1, 257, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 257)(None, real / 0.8)).softmax(-1)[0]
    logits = torch.cat([real, torch.full((1, 7), 9.0)], dim=1).expand(5000, -1)
    chosen = sampler(temperature=0.8, top_k=top_k, top_p=top_p).choose(logits, torch.arange(5000) / 5000)
    torch.testing.assert_close(chosen.bincount(minlength=257) / 5000, expected, rtol=0, atol=5e-4)
