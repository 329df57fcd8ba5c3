"""The shape of the code: a small top level, and imports that run one way."""

import ast
import graphlib

from helpers import ROOT

import objectives
from config import FORMS

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("*.py"), *(ROOT / "flatlm").rglob("*.py")]
}
FOLDERS = ["common", "layers", "text", "models", "training", "tools"]  # lowest first


def imports(path):
    """Wherever they stand: in a function, or for type checkers."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {name if (name := f"{node.module}.{a.name}") in FILES else node.module for a in node.names}
    return found


def test_the_top_level_is_small():
    assert len(list(ROOT.glob("*.py"))) <= 15


def test_there_is_no_import_cycle():
    graph = {name: imports(path) & FILES.keys() for name, path in FILES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES) and "model" in graph["pretrained"]


def test_a_folder_imports_only_from_those_below_it():
    def level(module):
        return next((i for i, folder in enumerate(FOLDERS) if module.startswith(f"flatlm.{folder}.")), None)

    pairs = [(name, other) for name, path in FILES.items() for other in imports(path)]
    pairs = [pair for pair in pairs if None not in map(level, pair)]
    assert pairs and [(name, other) for name, other in pairs if level(other) > level(name)] == []


def test_nothing_needs_compat():
    released = {path.stem for path in (ROOT / "compat").glob("*.py")}
    users = [*FILES.values(), *(ROOT / "experiments").rglob("*.py"), *(ROOT / "benchmarks").glob("*.py")]
    assert "ops" in released and [path for path in users if imports(path) & released] == []


def test_the_config_knows_what_each_shipped_objective_reads():
    assert {name: kind.reads for name, kind in objectives.OBJECTIVES.items()} == FORMS
