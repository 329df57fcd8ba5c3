import copy
import math

import pytest
import torch
from helpers import random_model
from hypothesis import given
from hypothesis import strategies as st

from config import OptimConfig, ScheduleConfig
from optim import Optimizer, parameter_groups, rate_multiplier


def follow(config, reference, role, dtype=torch.float32):
    """How far five steps move one group's weights, under our optimizer and under `reference(parameters)`."""
    ours = random_model(bias=True)
    start, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
    groups = [parameter_groups(model.named_parameters(), config)[role]["params"] for model in (start, ours, theirs)]
    optimizer, step = Optimizer(ours, config, dtype), reference(groups[2])
    for _ in range(5):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        optimizer.step()
        with torch.no_grad():
            step()
    return [torch.cat([(p - p0).flatten() for p, p0 in zip(group, groups[0], strict=True)]) for group in groups[1:]]


@pytest.mark.parametrize("role, decay", [(0, 0.1), (1, 0.1), (2, 0.0)])
def test_adamw_matches_torch_and_decays_only_matrices(role, decay):
    reference = lambda ps: torch.optim.AdamW(ps, 0.01, (0.9, 0.95), weight_decay=decay).step  # noqa: E731
    torch.testing.assert_close(*follow(OptimConfig(lr=0.01), reference, role), rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale, nesterov", [("original", True), ("match_rms_adamw", True), ("original", False)])
def test_muon_matches_torch(scale, nesterov, dtype):
    config = OptimConfig(name="muon", lr=0.02, muon_scale=scale, nesterov=nesterov)
    reference = lambda ps: torch.optim.Muon(ps, 0.02, 0.1, nesterov=nesterov, adjust_lr_fn=scale).step  # noqa: E731
    ours, theirs = follow(config, reference, 0, dtype)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()  # torch always iterates in bf16


def test_nora_follows_its_formula():
    def reference(weights):
        momenta = [torch.zeros_like(w) for w in weights]

        def step():
            for w, m in zip(weights, momenta, strict=True):
                m.copy_(0.95 * m + 0.05 * w.grad)
                for row, u in zip(w, 0.05 * w.grad + 0.95 * m, strict=True):
                    unit = row / max(row.norm(), 1e-10)
                    p = u - (u @ unit) * unit
                    row -= 5e-3 * math.sqrt(max(1, w.shape[0] / w.shape[1])) * p / max(p.norm(), 1e-10)

        return step

    torch.testing.assert_close(*follow(OptimConfig(name="nora_nadamw"), reference, 0), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name, role", [("nadamw", 0), ("nora_nadamw", 1)])
def test_nadamw_follows_its_formula(name, role):
    def reference(weights):
        states, steps = [[0, 0] for _ in weights], iter(range(1, 9))

        def step():
            t = next(steps)
            for w, state in zip(weights, states, strict=True):
                m, v = state[:] = 0.9 * state[0] + 0.1 * w.grad, 0.999 * state[1] + 0.001 * w.grad**2
                top = (0.9 * m + 0.1 * w.grad) / (1 - 0.9**t)
                w.copy_((1 - 0.01 * 0.1) * w - 0.01 * top / ((v / (1 - 0.999**t)).sqrt() + 1e-8))

        return step

    torch.testing.assert_close(*follow(OptimConfig(name=name, lr=0.01), reference, role), rtol=0, atol=1e-6)


def test_the_average_warms_up_to_its_decay():
    model = random_model()
    optimizer, p = Optimizer(model, OptimConfig(lr=0.1, ema_decay=0.3)), model.norm.weight
    expected = p.detach().clone()
    for t in range(6):
        p.grad = torch.randn_like(p)
        optimizer.step()
        decay = min(0.3, (1 + t) / (10 + t))
        expected = decay * expected + (1 - decay) * p.detach()
    torch.testing.assert_close(optimizer.state[p]["average"], expected)


@pytest.mark.parametrize("name", ["cosine", "sgdr"])
def test_cosines_match_torch(name):
    optimizer, schedulers = torch.optim.SGD([torch.zeros(1)], lr=1), torch.optim.lr_scheduler
    theirs = (
        schedulers.CosineAnnealingLR(optimizer, 40, 0.1)
        if name == "cosine"
        else schedulers.CosineAnnealingWarmRestarts(optimizer, 5, 2, 0.1)
    )
    config = ScheduleConfig(name=name, warmup_steps=4, floor=0.1, cycle_length=5)
    assert [rate_multiplier(config, t, 44) for t in range(4)] == [0.25, 0.5, 0.75, 1]
    for t in range(4, 44):
        assert rate_multiplier(config, t, 44) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize("shape, halfway", [("linear", 0.6), ("square", 0.4)])
def test_wsd_holds_then_decays(shape, halfway):
    config = ScheduleConfig(name="wsd", warmup_steps=10, floor=0.2, decay_shape=shape)
    assert [rate_multiplier(config, t, 110) for t in (10, 90, 100, 110, 500)] == pytest.approx(
        [1, 1, halfway, 0.2, 0.2]
    )


@given(st.sampled_from(["constant", "cosine", "wsd", "sgdr"]), st.integers(1, 300), st.floats(0, 1))
def test_no_step_of_any_schedule_is_wasted_or_above_the_peak(name, total, ratio):
    config = ScheduleConfig(name=name, warmup_ratio=ratio)
    assert all(0 < rate_multiplier(config, t, total) <= 1 for t in range(total))
