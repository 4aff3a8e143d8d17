"""Imports run one way. Those inside functions, and those for annotations alone, count too."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import networkx as nx
import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def imports():
    """An edge from each module to each that it imports. Names leave out the package's."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("tree_density/**/*.py")}
    graph = nx.DiGraph()
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph.add_edges_from((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                graph.add_edges_from((module, name) for a in node.names for name in (source, f"{source}.{a.name}"))
    return nx.relabel_nodes(graph.subgraph(paths), lambda name: name.removeprefix("tree_density."))


def test_no_modules_import_one_another(imports):
    assert imports.has_edge("distributions.tree", "distributions.conditioned")
    assert [modules for modules in nx.strongly_connected_components(imports) if len(modules) > 1] == []


def test_each_layer_imports_only_those_above_it_in_the_manual(imports):
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    rows = [re.findall(r"`(\w+)/?`", cell) for cell in re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)]
    rank = {name: number for number, names in enumerate([*rows, ["__main__", "__init__"]]) for name in names}
    assert [(a, b) for a, b in imports.edges if rank[a.split(".")[0]] < rank[b.split(".")[0]]] == []
