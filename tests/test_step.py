"""Between two rows of metrics the host reads nothing, and all that is promised of a step still holds."""

import contextlib
import functools
import json
import math
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    SHORT,
    SMALL,
    assert_same_run,
    column,
    few_sums,
    history,
    jsonl,
    last_tensors,
    python,
    random_model,
    sentences,
    small,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from config import OptimConfig
from flatlm.common.errors import DivergedError, RunError
from flatlm.layers.kernels import grouped
from flatlm.models import checkpoint
from flatlm.monitoring.metrics import Tracker
from flatlm.setup import plan
from flatlm.training import checkpoints, cuda_graph
from flatlm.training.log import Log
from loss import NextToken
from optim import OPTIMIZERS, Optimizer
from pretrained import open_model
from train import train

QUIET = ["train.max_steps=8", "log.interval=4", "log.sample_interval=0", "train.micro_batch_size=2"]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def reads(self):
        """Operators that give the host a value, or whose result's shape depends on one."""
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        suspects = [(function, args) for function, args, *_ in self.calls if tags & set(function.tags)]
        return [str(function) for function, args in suspects if not is_gather(function, args)]


def is_gather(function, args):
    return function is torch.ops.aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])


class Conversions(TorchFunctionMode):
    """The reads that are no operators."""

    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.__format__):
            self.reads.append(function.__name__)
        return function(*args, **kwargs or {})


def reads_in_steps_5_to_7(config, monkeypatch):
    """From the end of step 4, which writes a row, to the end of step 7, which is the last that does not."""
    operators, conversions, watching, real = Operators(), Conversions(), contextlib.ExitStack(), Log.write
    steps = iter(range(1, 99))

    def write(self):
        real(self)
        if (step := next(steps)) == 4:
            watching.enter_context(operators), watching.enter_context(conversions)
        elif step == 7:
            watching.close()

    monkeypatch.setattr(Log, "write", write)
    with watching:
        train(config)
    assert sum(f is torch.ops.aten._fused_adamw_.default for f, *_ in operators.calls) >= 3
    return operators.reads() + conversions.reads


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(small(f"log.out_dir={tmp_path_factory.mktemp('base')}", "train.max_steps=1"))["folder"]


@pytest.mark.parametrize(
    "more",
    [
        "optim.name=adamw optim.ema_decay=0.9 train.precision=fp16",
        "optim.name=muon optim.ema_decay=0.9 model.experts=4",
        "objective=sft data.path=sums.jsonl",
        "objective=dpo data.path=sums.jsonl",
        "objective=grpo data.path=sums.jsonl",
        "objective=distill loss.teacher=BASE",
    ],
)
def test_nothing_is_read_between_two_rows(more, base, monkeypatch):
    monkeypatch.setattr(grouped, "runs_grouped_mm", lambda *_: True)  # the experts' kernel of a GPU with bf16
    few_sums()
    assert reads_in_steps_5_to_7(small(*QUIET, *more.replace("BASE", base).split()), monkeypatch) == []


def test_a_read_would_be_seen(monkeypatch):
    real = NextToken.loss

    def loss(self, batch):
        batch.ids.max().item(), batch.ids[batch.real], batch.ids.tolist()
        return real(self, batch)

    monkeypatch.setattr(NextToken, "loss", loss)
    assert sorted(Counter(reads_in_steps_5_to_7(small(*QUIET), monkeypatch)).values()) == [6, 6, 6]


@pytest.mark.full
def test_two_ranks_pickle_nothing_between_two_rows():
    Path("counted.py").write_text(f"""
import pathlib, runpy, sys
from torch.distributed import distributed_c10d as c10d
sys.path.insert(0, {str(ROOT)!r})
from flatlm.training.log import Log
pickled, by_step, real = [], [], c10d._object_to_tensor
c10d._object_to_tensor = lambda *args: pickled.append(1) or real(*args)
write = Log.write
Log.write = lambda self: (write(self), by_step.append(len(pickled)))
runpy.run_path({str(ROOT / "train.py")!r}, run_name="__main__")
pathlib.Path("counts.json").write_text(str(by_step))
""")
    jsonl("a.jsonl", sentences(300))
    for more in ([], ["data.sources=[{path: a.jsonl, streaming: true}]"]):
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", 2]
        python(*torchrun, "counted.py", "--set", *SMALL, *SHORT, *QUIET, *more)
        counts = json.loads(Path("counts.json").read_text())
        assert counts[2] < counts[3] == counts[6] < counts[7]


def with_gradients(name, layers, **options):
    model = random_model(n_layers=layers, bias=True)
    for p in model.parameters():
        p.grad = torch.randn_like(p)
    optimizer = Optimizer(model, OptimConfig(name=name, ema_decay=0.9, **options))
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_deep_model_takes_as_many_operators_to_update_as_a_shallow_one(name):
    counts = []
    for layers in (2, 12):
        _, optimizer = with_gradients(name, layers)
        optimizer.skip = torch.zeros(())
        with Operators() as operators:
            optimizer.step()
        counts.append(len(operators.calls))
        assert operators.reads() == []
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("name", [*OPTIMIZERS, "torch.optim:Adagrad"])
def test_a_skipped_step_changes_no_bit_of_the_weights_or_the_state(name):
    model, optimizer = with_gradients(name, 1)

    def everything():
        leaves = tree_leaves([list(model.parameters()), list(optimizer.state.values())])
        return [leaf.clone() for leaf in leaves if torch.is_tensor(leaf)]

    before = everything()
    for p in model.parameters():
        p.grad.fill_(math.nan)
    optimizer.skip = torch.ones(())
    optimizer.step()
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)


@settings(max_examples=10)
@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), min_size=3, max_size=6))
def test_a_parameter_that_sometimes_has_no_gradient_is_updated_as_torch_would(steps):
    ours, theirs = (torch.nn.ParameterList(torch.ones(3) for _ in range(2)) for _ in range(2))
    optimizer = Optimizer(ours, OptimConfig(lr=0.1))
    reference = torch.optim.AdamW(theirs, 0.1, (0.9, 0.95), weight_decay=0)
    for t, (*has_gradient, is_skipped) in enumerate(steps):
        for a, b, has in zip(ours, theirs, has_gradient, strict=True):
            a.grad = b.grad = torch.arange(3.0) - t if has else None
        optimizer.skip = torch.tensor(float(is_skipped))
        optimizer.step()
        if not is_skipped:
            reference.step()
    torch.testing.assert_close(list(ours), list(theirs))


def spoil(monkeypatch, factor_at):
    """Multiply each step's loss by `factor_at(step)`."""
    real, step = NextToken.loss, [0]
    monkeypatch.setattr(NextToken, "prepare", lambda self, loader, n: (step.__setitem__(0, n), (next(loader), {}))[1])
    monkeypatch.setattr(NextToken, "loss", lambda self, batch: (real(self, batch)[0] * factor_at(step[0]), {}))


def test_how_often_a_run_logs_changes_neither_its_weights_nor_what_it_reports(monkeypatch, capsys):
    spoil(monkeypatch, lambda step: {3: math.nan, 13: 1000}.get(step, 1))
    said = []
    for name, interval in (("often", 1), ("seldom", 7)):
        train(small("train.max_steps=14", f"log.interval={interval}", "optim.ema_decay=0.9"), name)
        said.append(capsys.readouterr().err.replace(name, "RUN"))
    assert said[0] == said[1] and "step 3 skipped" in said[0] and "--config runs/RUN/config.yaml --step 13" in said[0]
    torch.testing.assert_close(last_tensors("runs/often"), last_tensors("runs/seldom"), rtol=0, atol=0)
    every, row = history("runs/often"), history("runs/seldom")[1]
    assert (row["max_loss"], row["max_loss_step"]) == (every[12]["loss"], 13)
    assert (row["max_grad_norm"], row["max_grad_norm_step"]) == (every[12]["grad_norm"], 13)


@pytest.mark.parametrize(
    "is_bad, steps, message, last",
    [(lambda step: step > 2, 30, "5 steps in a row", 7), (lambda step: step % 5, 50, "most recent steps", 18)],
)
def test_a_run_diverges_at_the_same_step_though_that_is_read_later(is_bad, steps, message, last, monkeypatch):
    spoil(monkeypatch, lambda step: math.nan if is_bad(step) else 1)
    with pytest.raises(DivergedError, match=message):
        train(small(f"train.max_steps={steps}", "log.interval=25"), "a")
    assert json.loads(Path("runs/a/summary.json").read_text()) == {"status": "diverged", "steps": last}


def test_a_short_run_that_mostly_failed_is_no_success(monkeypatch):
    spoil(monkeypatch, lambda step: math.nan if step % 3 else 1)
    with pytest.raises(RunError, match="skipped most steps"):
        train(small(), "a")
    assert json.loads(Path("runs/a/summary.json").read_text())["skipped_steps"] == 4


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_error_inside_a_step_saves_the_one_before(where, monkeypatch):
    config = functools.partial(small, *QUIET, "model.dropout=0.1")
    train(config(), "straight")
    real, calls = NextToken.loss, iter(range(1, 99))

    def loss(self, batch):
        total, metrics = real(self, batch)
        if next(calls) == 14:  # the second micro-batch of step 7, when steps 5 and 6 have not been read
            total.register_hook(lambda _: 1 / 0) if where == "backward" else 1 / 0
        return total, metrics

    monkeypatch.setattr(NextToken, "loss", loss)
    with pytest.raises(ZeroDivisionError):
        train(config(), "broken")
    assert open_model("runs/broken").saved.step == 6
    train(config(), "broken", resume=True)
    assert_same_run("runs/straight", "runs/broken")


def test_an_error_inside_the_update_saves_nothing(monkeypatch):
    real = Optimizer.update
    monkeypatch.setattr(Optimizer, "update", lambda self, *args: (real(self, *args), 1 / (self.calls - 3)))
    with pytest.raises(ZeroDivisionError):
        train(small(), "a")
    assert not list(Path("runs/a").glob("checkpoint-*"))


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(monkeypatch):
    config = functools.partial(small, "checkpoint.interval=2", "optim.ema_decay=0.9", "eval.interval=2")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "BACKGROUND_SHARE", 0)
        train(config(), "waiting")
    step_3_is_done, real_write = threading.Event(), checkpoint.write

    def write(*args):
        assert step_3_is_done.wait(60)
        real_write(*args)

    monkeypatch.setattr(checkpoint, "write", write)
    monkeypatch.setattr(Tracker, "log", lambda self, row: row["step"] == 3 and step_3_is_done.set())
    train(config(), "background")
    files = sorted(path.relative_to("runs/waiting") for path in Path("runs/waiting").glob("*/*.safetensors"))
    assert len(files) == 12
    for file in files:
        assert ("runs/waiting" / file).read_bytes() == ("runs/background" / file).read_bytes(), file


def test_skipped_steps_leave_out_their_batches_and_move_nothing_else():
    train(small("optim.lr=0"), "all")
    assert train(small("optim.lr=0", "data.skip_steps=[2, 4]"), "fewer")["skipped_steps"] == 2
    every, fewer = history("runs/all"), history("runs/fewer")
    assert [row.get("loss") for row in fewer] == [None if row["step"] in (2, 4) else row["loss"] for row in every]
    assert column("runs/fewer", "tokens_per_sec")[1] == 0
    assert column("runs/fewer", "tokens") == [128, 128, 256, 256, 384, 512]  # Only trained tokens count.


def test_a_schedule_free_optimizer_is_validated_and_saved_at_its_evaluation_point():
    Path("free.py").write_text("""import torch
class Free(torch.optim.SGD):
    is_training = False
    def move(self, to_training):
        if to_training != self.is_training and self.state:
            for p in self.state:
                p.data.mul_(3 if to_training else 1 / 3)
        self.is_training = to_training
    def train(self): self.move(True)
    def eval(self): self.move(False)
    def step(self):
        assert self.is_training
        super().step()
""")
    config = functools.partial(small, "optim.args={momentum: 0.5}", "eval.interval=2")
    plain = train(config("optim.name=torch.optim:SGD"), "plain")
    train(config("optim.name=free.py:Free", "train.stop_after_step=3"), "free")
    assert train(config("optim.name=free.py:Free"), "free", resume=True)["final_val_loss"] != plain["final_val_loss"]
    assert column("runs/free", "loss") == column("runs/plain", "loss")
    scored = {name: tensor / 3 for name, tensor in last_tensors("runs/plain").items()}
    torch.testing.assert_close(last_tensors("runs/free"), scored)


def test_a_step_that_is_replayed_as_a_graph_trains_as_one_that_is_run(monkeypatch, capsys):
    """A CUDA graph repeats kernels on fixed addresses, with the host's numbers frozen in. So does this, on a CPU."""
    replays = []

    def capture(step):
        with Operators() as recorded:
            outcome = step()

        @torch.no_grad()
        def replay():
            replays.append(1)
            for function, args, kwargs, result in recorded.calls if len(replays) > 1 else []:  # recording ran it once
                if (
                    function.namespace == "aten"
                    and not function.is_view
                    and torch.Tag.inplace_view not in function.tags
                ):
                    for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                        if torch.is_tensor(old) and old is not new:
                            old.copy_(new)

        return replay, outcome

    constant = ["schedule.name=wsd", "schedule.warmup_steps=0", "schedule.decay_steps=5"]  # from step 2 to 3
    config = functools.partial(small, *QUIET, *constant, "optim.ema_decay=0.9", "train.fast_paths=false")
    train(config(), "run")
    monkeypatch.setattr(plan, "choose_cuda_graph", lambda *_: ("step", "default"))
    monkeypatch.setattr(cuda_graph, "capture", lambda step: torch.zeros(2).view(3))
    train(config(), "fell-back")
    assert "cannot be captured" in capsys.readouterr().err
    assert_same_run("runs/run", "runs/fell-back")
    monkeypatch.setattr(cuda_graph, "capture", capture)
    train(config(), "replayed")
    assert len(replays) == 6
    assert_same_run("runs/run", "runs/replayed")
