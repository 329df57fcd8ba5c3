"""The shape of the code: imports run one way, and the core works without the extensions."""

import ast
import graphlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_run, needs_whole_copy, python, small

from flatlm.__main__ import new
from flatlm.shipped import EXTENSIONS, extension_of
from train import train

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("*.py"), *(ROOT / "flatlm").rglob("*.py")]
}
LAYERS = [None, *EXTENSIONS]  # None is the core


def imports(source):
    """Wherever they stand: in a function, or in a call of importlib. Only extensions.load may reach further."""
    found = set()
    body = [n for n in ast.parse(source).body if not (isinstance(n, ast.If) and "TYPE_CHECKING" in ast.unparse(n.test))]
    for node in (node for top in body for node in ast.walk(top)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {name if (name := f"{node.module}.{a.name}") in FILES else node.module for a in node.names}
        elif isinstance(node, ast.Call) and re.search("(import|run)_module$", ast.unparse(node.func)):
            found |= {argument.value for argument in node.args if isinstance(argument, ast.Constant)}
    return found & FILES.keys()


GRAPH = {name: imports(path.read_text(encoding="utf-8")) for name, path in FILES.items()}


@pytest.mark.parametrize(
    "source",
    ["def f():\n import train", "from train import train", "importlib.import_module('train')"],
)
def test_a_hidden_import_is_seen(source):
    assert len(imports(source)) == 1


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(FILES) and "model" in GRAPH["pretrained"]


@needs_whole_copy
def test_the_core_imports_no_extension_and_an_extension_only_those_before_it():
    layer = {name: LAYERS.index(extension_of(path.relative_to(ROOT))) for name, path in FILES.items()}
    assert {*layer.values()} == {*range(len(LAYERS))}
    assert [(name, other) for name, others in GRAPH.items() for other in others if layer[other] > layer[name]] == []


def test_only_three_files_of_the_core_read_the_keys_that_choose_an_extension():
    """config.py declares these keys, extensions.py chooses a seam's class by them, and migrations.py updates them."""
    tests_a_key = re.compile(r"\.lora\b|\.transformers\b|\.form (==|!=|in|not in) ")
    core = [path for path in FILES.values() if not extension_of(path.relative_to(ROOT))]
    found = {
        path.name
        for path in core
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute | ast.Compare) and tests_a_key.search(re.sub("'.*'", "", ast.unparse(node)))
    }
    assert found == {"config.py", "extensions.py", "migrations.py"}


@needs_whole_copy
def test_every_module_that_the_core_asks_for_by_name_exists():
    asked = {
        name
        for path in FILES.values()
        for name in re.findall(r'(?:extensions\.| )load\(\s*"([\w.]+)", ', path.read_text())
    }
    assert "objectives" in asked and all(extension_of(FILES[name].relative_to(ROOT)) for name in asked)


@needs_whole_copy
@pytest.mark.slow
def test_plain_pretraining_imports_of_the_extensions_only_their_settings():
    program = "import sys, train; from helpers import small; train.train(small()); print('modules:', *sys.modules)"
    output = python("-c", program, env={"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}, cold=True)
    imported = FILES.keys() & output.rpartition("modules:")[2].split()
    found = {name for name in imported if extension_of(FILES[name].relative_to(ROOT))}
    assert "model" in imported and found == {"flatlm.posttrain", "flatlm.posttrain.settings"}
    unused = {"remote", "network", "streaming", "folders", "vocabulary", "pretrained", "trackers", "time_budget"}
    unused |= {"fsdp2", "zero", "tensor_parallel", "context_parallel", "diagnostics", "grouped", "resume", "surgery"}
    assert not {name.rpartition(".")[2] for name in imported} & unused


@needs_whole_copy
@pytest.mark.slow
def test_a_core_copy_trains_resumes_generates_and_says_what_it_lacks():
    assert new(core := Path("core").resolve(), core=True) == 0
    assert not any(extension_of(path.relative_to(core)) for path in core.rglob("*"))
    train(small(), "straight")
    train(small("train.stop_after_step=2"), "a")  # A run moves between the two copies, in both directions.
    python(core / "train.py", "--run-name", "a", "--resume", "--set", "train.stop_after_step=4")
    train(small(), "a", resume=True)
    assert_same_run("runs/straight", "runs/a")
    prompt = ["runs/a", "--prompt", "def ", "--max-tokens", 9]
    assert python(core / "generate.py", *prompt) == python("generate.py", *prompt)
    assert "0 failed" in python(core / "check.py", "--only", "causal", "resume", "export")
    for command, missing in [
        (["train.py", "--set", "objective=sft"], "posttrain"),
        (["train.py", "--set", "rollout.top_k=3"], "posttrain"),
        (["train.py", "--set", "model.init_from=runs/a", "lora.rank=2"], "posttrain"),
        (["generate.py", "runs/a", "--chat", "--prompt", "Hi"], "posttrain"),
        (["generate.py", "owner/model"], "hf"),
    ]:
        [line] = python(core / command[0], *command[1:], status=2).splitlines()
        assert f"needs flatlm/{missing}" in line

    (core / "model.py").write_text(edited := (ROOT / "model.py").read_text() + "# my edit\n")
    advice = line.rpartition(": ")[2].replace("flatlm", f"{sys.executable} {ROOT}/flatlm/__main__.py")
    subprocess.run(advice, shell=True, cwd=core, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "perplexity" in python(core / "eval.py", "runs/a") and (core / "model.py").read_text() == edited
