"""The losses by themselves: what they read, SFT's accuracy, and KTO and the reward model against TRL."""

import copy
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import column, first_step, jsonl, random_model, small
from hypothesis import given
from hypothesis import strategies as st

from config import FORMS
from data import Splitter, pack
from export import export
from flatlm.common.running_means import add, means
from flatlm.dataset.examples import Example, Sequence, flatten
from flatlm.distributed.engine import Ranks
from flatlm.hf import stock
from flatlm.posttrain.rl.rollouts import RewardFunction
from flatlm.posttrain.settings import Reward
from flatlm.tokenizer import byte_tokenizer
from loss import make_objective
from objectives import OBJECTIVES, mismatched
from pretrained import open_model
from train import train

CPU, META = torch.device("cpu"), torch.device("meta")
TRL = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


def row(prompt, *answers, **note):
    sequences = [[Sequence(prompt + ids, [False] * len(prompt) + [True] * len(ids))] for ids in answers]
    return Example(*flatten(sequences), note)


def built(settings, model, reference=None, device=CPU, micro_batch_size=4):
    ranks = {"ranks": Ranks(0, 1), "splitter": Splitter(micro_batch_size)}
    return make_objective(small(*settings.split()), byte_tokenizer(), model, reference, device, **ranks)


@pytest.mark.parametrize(
    "settings, answers",
    [
        ("objective=sft loss.neftune_alpha=5", 1),
        ("objective=dpo loss.sft_weight=1", 2),
        ("objective=grpo loss.ratio=answer loss.average=answers", 2),
        ("objective=kto", 1),
        ("objective=reward", 2),
    ],
)
def test_a_step_reads_no_tensor(settings, answers):
    """On the meta device, where a tensor has no values and any read raises."""

    def model(ids, targets, weights=None, entropy=False, **options):
        values = torch.zeros(ids.shape, device=META, requires_grad=True)
        return (values, values) if entropy else values if weights is None else values.sum()

    objective = built(settings, model, model, META)
    batch = pack([row([1, 2, 3], *[[4, 5], [6]][:answers], rewards=[0, 1], label=True)] * 2).to(META)
    objective.begin_step([batch], list)
    loss, metrics = objective.loss(batch)
    totals = add(add({}, metrics), {"loss": (loss, objective.count(batch))})
    assert isinstance(totals["loss"][1], int) and totals["loss"][0].is_meta and not totals["loss"][0].requires_grad


def test_metrics_keep_their_digits_over_many_steps():
    totals, tenth = {}, torch.tensor(0.1, dtype=torch.bfloat16)
    for _ in range(5000):
        totals = add(totals, {"a": (tenth, torch.tensor(True)), "b": (1.0, 0)})
    assert means(totals, lambda mine: [mine]) == {"a": tenth.item()}


def test_sft_reports_how_often_the_argmax_is_right():
    model = random_model()

    def greedy(ids, count):
        for _ in range(count):
            ids = [*ids, int(model(torch.tensor([ids]))[0, -1].argmax())]
        return ids[-count:]

    right, other = greedy([1, 2], 3), greedy([3], 2)
    batch = pack([row([1, 2], right), row([3], [other[0], (other[1] + 1) % 257])])
    with torch.no_grad():
        found = means(built("objective=sft", model).validate([batch, pack([])], 0), lambda mine: [mine])
        logits = model(batch.ids, lengths=batch.lengths)
    assert (found["token_accuracy"], found["exact_match"]) == (4 / 5, 1 / 2)
    assert found["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits.mT, batch.targets).item())


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=4), min_size=1, max_size=5), st.integers(1, 3))
def test_mismatched_rows_do_not_depend_on_the_number_of_ranks(answers, world):
    rows = [row([50 + i] * (1 + i % 2), answer) for i, answer in enumerate(answers)]
    barrier, offered = threading.Barrier(world, timeout=20), [None] * world

    def on_rank(rank):
        def gather(answers):
            offered[rank] = answers
            barrier.wait()
            return offered

        splitter = Splitter(4, rank, world)
        return mismatched(splitter.share(rows), splitter, gather, longest=5)[0]

    with ThreadPoolExecutor(world) as pool:
        shares = list(pool.map(on_rank, range(world)))
    for i in range(len(rows)):
        found, expected = shares[i % world][i // world], row([50 + i] * (1 + i % 2), answers[i - 1])
        assert (found.ids.tolist(), found.flags.tolist()) == (expected.ids[:5].tolist(), expected.flags[:5].tolist())


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(small("train.max_steps=2", f"log.out_dir={tmp_path_factory.mktemp('base')}"))["folder"]


@pytest.mark.slow
def test_kto_matches_trl(base):
    import datasets
    import transformers
    import trl

    export(base, Path("start"))
    policy, their_reference = (transformers.AutoModelForCausalLM.from_pretrained("start") for _ in range(2))
    rng = random.Random(0)
    texts = [
        {"prompt": f"Q{i}" * (1 + i % 2), "completion": " a" * rng.randint(1, 4), "label": i != 1} for i in range(4)
    ]
    reference = open_model(base).load()
    model = copy.deepcopy(reference).requires_grad_()
    ours = [row([*text["prompt"].encode()], [*text["completion"].encode(), 256], label=text["label"]) for text in texts]
    whole = pack(ours)
    model(whole.ids, whole.targets, lengths=whole.lengths).sum().backward()
    for p in model.parameters():  # towards all the answers, or the KL would be clamped to 0
        p.data, p.grad = p.data + 0.002 * p.grad.sign(), None
    policy.load_state_dict(stock.export_weights(model))

    objective = built(
        "objective=kto loss.kto_weights=[1.0,2.5] loss.dpo_beta=0.3", model, reference, micro_batch_size=3
    )
    batches = objective.splitter.split(ours, 4)
    objective.begin_step(batches, list)
    loss = sum(objective.loss(batch)[0] for batch in batches) / 4
    loss.backward()

    config = trl.KTOConfig("trl", beta=0.3, undesirable_weight=2.5, per_device_train_batch_size=4, **TRL)
    tokenizer = transformers.AutoTokenizer.from_pretrained("start")
    data = datasets.Dataset.from_list(texts)
    trainer = trl.KTOTrainer(policy, their_reference, config, train_dataset=data, processing_class=tokenizer)
    expected = trainer.compute_loss(policy.train(), next(iter(trainer.get_train_dataloader())))
    expected.backward()
    assert objective.kl > 0.5 and loss.item() == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(model.head.weight.grad, policy.lm_head.weight.grad, atol=1e-5, rtol=1e-3)


def preferences():
    def reply(text):
        return [{"role": "assistant", "content": text}]

    prompts = [[{"role": "user", "content": str(i)}] for i in range(60)]
    rows = [{"prompt": p, "chosen": reply("yes"), "rejected": reply("no" * (1 + i % 2))} for i, p in enumerate(prompts)]
    return [row | {"margin": i / 100} for i, row in enumerate(rows)]


def judge_config(base, *more):
    data = f"data.path={jsonl('pairs.jsonl', preferences())}"
    return small(f"model.init_from={base}", "objective=reward", data, "optim.name=adamw", "optim.lr=0.01", *more)


@pytest.mark.slow
def test_the_reward_model_matches_trl(base):
    import datasets
    import transformers
    import trl

    config = judge_config(base, "train.max_steps=1", "loss.center_rewards=0.1", "train.micro_batch_size=4")
    export(train(config, "judge")["folder"], Path("out"))
    ours, engine, [batch] = first_step(
        judge_config("runs/judge", "loss.center_rewards=0.1", "train.micro_batch_size=4")
    )
    loss = ours.loss(batch)[0] / 4
    loss.backward()
    asked = [int(ours.tokenizer.decode(example.ids).split("\n")[1]) for example in batch.examples]
    judge = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out", pad_token="~")
    data = datasets.Dataset.from_list([preferences()[i] for i in asked])
    settings = trl.RewardConfig("trl", center_rewards_coefficient=0.1, per_device_train_batch_size=4, **TRL)
    trainer = trl.RewardTrainer(judge, settings, train_dataset=data, processing_class=tokenizer)
    expected = trainer.compute_loss(judge.train(), next(iter(trainer.get_train_dataloader())))
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(engine.model.head.weight.grad[:1], judge.score.weight.grad, atol=1e-5, rtol=1e-3)


def test_a_reward_model_learns_and_pays_the_same_from_its_run_as_from_its_export(base):
    train(judge_config(base), "judge")
    assert column("runs/judge", "val_accuracy")[-1] == 1
    export("runs/judge", Path("out"))
    pair = preferences()[0]
    columns = {"prompts": [pair["prompt"]] * 2, "completions": [pair["chosen"], pair["rejected"]]}
    ours, theirs = (
        RewardFunction(Reward("classifier", args={"model": name}))(columns) for name in ("runs/judge", "out")
    )
    assert ours == pytest.approx(theirs, abs=1e-4) and ours[0] > ours[1]


@pytest.mark.slow
def test_a_run_keeps_its_reward_model_when_that_run_is_deleted(base):
    train(judge_config(base), "judge")
    online = ["objective=online_grpo", "model.init_from=runs/judge", "data.path=builtin:arithmetic"]
    online += ["rollout.rewards=[{function: classifier, args: {model: runs/copy}}]", "rollout.max_tokens=4"]
    shutil.copytree("runs/judge", "runs/copy")
    train(small(*online, "train.max_steps=2"), "straight")
    train(small(*online, "train.max_steps=2", "train.stop_after_step=1"), "broken")
    shutil.rmtree("runs/copy")
    train(small(*online, "train.max_steps=2"), "broken", resume=True)
    assert column("runs/broken", "reward") == column("runs/straight", "reward")


def test_the_config_knows_what_each_shipped_objective_reads():
    assert {name: kind.reads for name, kind in OBJECTIVES.items()} == FORMS
