"""Budgets that a comparison makes equal, where the batch size has stages or comes from the dial."""

import pytest
from helpers import small

from config_io import load_config, updated
from flatlm.lab.ablation import vet
from flatlm.lab.sweep import plan_of
from flatlm.lab.variants import Variant
from flatlm.lab.verdicts import equal_budget


def test_a_variant_with_stages_gets_the_baselines_tokens():
    baseline = plan_of(small("train.batch_size=16", "train.max_tokens=100000"))
    staged = small("train.batch_size=[[0, 4], [0.5, 16]]", "train.max_tokens=70000")
    equalized = updated(staged, equal_budget(plan_of(staged), baseline, "tokens"))
    assert plan_of(equalized)["tokens"] == pytest.approx(baseline["tokens"], rel=0.01)


@pytest.mark.slow
def test_a_sweep_sees_the_batch_size_that_the_dial_derives():
    config = load_config("depth-small", ["data.path=builtin:arithmetic", "data.tokenizer=byte", "model.depth=3"])
    plan = vet(variant := Variant("deeper", (), config), None)
    assert variant.config.train.batch_size == plan["derived"]["train.batch_size"] != updated(config).train.batch_size
