"""The shape of the code: a small top level, small folders, and imports that run one way."""

import ast
import graphlib
import re

import pytest
from helpers import ROOT

import objectives
from config import FORMS

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("*.py"), *(ROOT / "flatlm").rglob("*.py")]
}
# model.experts is short for naming this layer, which is then loaded as a user's own would be.
NAMED_BY_A_KEY = {("config", "flatlm.models.experts")}


def imports(source):
    """Wherever they stand: in a function, for type checkers, or in a string. A script's last block is its own top."""
    found = set()
    body = [n for n in ast.parse(source).body if not (isinstance(n, ast.If) and "__main__" in ast.unparse(n.test))]
    for node in (node for top in body for node in ast.walk(top)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {name if (name := f"{node.module}.{a.name}") in FILES else node.module for a in node.names}
        elif isinstance(node, ast.Constant) and (named := re.fullmatch(r"(flatlm\.[\w.]+)(:\w+)?", str(node.value))):
            found.add(named[1])
        elif isinstance(node, ast.Call) and re.search("(import|run)_module$", ast.unparse(node.func)):
            found |= {argument.value for argument in node.args if isinstance(argument, ast.Constant)}
    return found & FILES.keys()


GRAPH = {name: imports(path.read_text(encoding="utf-8")) for name, path in FILES.items()}
GRAPH = {name: {other for other in others if (name, other) not in NAMED_BY_A_KEY} for name, others in GRAPH.items()}


@pytest.mark.parametrize(
    "source",
    ["def f():\n import train", "from train import loop", "importlib.import_module('train')", "x = 'flatlm.api:load'"],
)
def test_a_hidden_import_is_seen(source):
    assert len(imports(source)) == 1


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(FILES) and "model" in GRAPH["pretrained"]


def test_the_config_knows_what_each_shipped_objective_reads():
    assert {name: kind.reads for name, kind in objectives.OBJECTIVES.items()} == FORMS
