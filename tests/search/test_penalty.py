import itertools
import math
from types import SimpleNamespace

import pytest
import torch

import tree_density as td
from tests.helpers import undirected
from tree_density.data.reading import read_rows
from tree_density.information.edges import edge_gains, family_scorer
from tree_density.search import arrows, networks
from tree_density.search.multiplicity import credible_edges


def hidden(x):
    return x.float().masked_fill(torch.rand(x.shape) < 0.3, math.nan)


def code_and_name(levels, rows):
    code = torch.randint(levels, (rows,))
    return torch.stack([code, torch.randperm(levels)[code], *torch.randint(levels, (2, rows))], 1)


@pytest.mark.parametrize("max_parents", [1, 2, "auto"])
@pytest.mark.parametrize(("levels", "rows"), [(200, 5000), (500, 2000)])
def test_only_the_one_to_one_link_is_kept_among_many_levels(levels, rows, max_parents):
    assert undirected(td.learn_structure(code_and_name(levels, rows), max_parents=max_parents)) == {(0, 1)}


@pytest.mark.parametrize("how", ["missing", "weights", "counts", "classes", "stream", "constraints"])
def test_a_one_to_one_link_is_kept_however_the_rows_come(how):
    x, options = code_and_name(150, 2000), {}
    if how == "missing":
        x = hidden(x)
    elif how == "weights":
        options = {"weights": torch.randn(2000).exp()}
    elif how == "counts":
        x, counts = x.unique(dim=0, return_counts=True)
        options = {"weights": counts}
    elif how == "classes":
        options = {"context": torch.randint(2, (2000, 1)).float()}
    elif how == "stream":
        x = torch.utils.data.DataLoader(x, batch_size=500)
    else:
        options = {"constraints": td.Constraints(order=range(4))}
    assert undirected(td.learn_structure(x, discrete=range(4), **options)) == {(0, 1)}


def test_a_sparse_gain_is_what_refitting_without_each_row_scores():
    x = code_and_name(12, 60)[:, :2]

    def left_out(alpha, parent):
        total = 0
        for row in range(60):
            others = (parent == parent[row]) & (torch.arange(60) != row)
            total += math.log(((x[others, 0] == x[row, 0]).sum() + alpha) / (others.sum() + 12 * alpha))
        return total

    alone = max(left_out(0.02 * 10 ** (step / 2), torch.zeros(60)) for step in range(13))
    expected = (left_out(0.02, x[:, 1]) - alone - 2 * math.log(20)) / 60
    rows = read_rows(x, {0: 12, 1: 12}, None)[0]
    assert edge_gains(rows, "binned", "auto").gains[0, 1].item() == pytest.approx(expected, abs=1e-5)
    information, charge = family_scorer(rows, None, rows, "auto", None)([(0, ())], torch.tensor([[1]]).cpu().numpy())
    assert information.item() == pytest.approx(td.mutual_information(x)[0, 1].item(), abs=1e-5)
    assert (information - charge).item() == pytest.approx(expected, abs=1e-5)


def mixed(values):
    return torch.cat([torch.randint(4, (600, 8)), values], 1)


INDEPENDENT = {
    "binary": lambda: (torch.randint(2, (3000, 20)), {}),
    "network": lambda: (torch.randint(2, (1000, 20)), {"max_parents": 2}),
    "gaussian": lambda: (torch.randn(300, 20), {"factor": "gaussian"}),
    "few rows": lambda: (torch.randn(12, 40), {"factor": "gaussian"}),
    "binned": lambda: (torch.randn(300, 20), {}),
    "weighted bins": lambda: (torch.randn(1000, 20), {"weights": torch.randn(1000).exp()}),
    "mixed": lambda: (mixed(torch.randn(600, 8)), {}),
    "heavy tails": lambda: (mixed(torch.randn(600, 8).exp()), {"factor": "gaussian"}),
    "missing": lambda: (hidden(torch.randint(2, (1000, 20))), {}),
    "classes": lambda: (torch.randint(2, (1000, 20)), {"context": torch.randint(3, (1000, 1)).float()}),
    "ordered": lambda: (torch.randint(2, (1000, 20)), {"constraints": td.Constraints(order=range(20))}),
}


@pytest.mark.parametrize("kind", INDEPENDENT)
def test_independent_columns_get_less_than_one_edge_on_average(kind):
    assert (
        sum(len(td.learn_structure(x, **options).edges) for x, options in (INDEPENDENT[kind]() for _ in range(8))) < 8
    )


def test_a_linked_block_does_not_excuse_chance_edges_beside_it():
    x = torch.cat([torch.randn(1000, 20).cumsum(1), torch.randn(1000, 40)], 1)
    edges = undirected(td.learn_structure(x, factor="gaussian"))
    assert edges >= set(itertools.pairwise(range(20)))
    assert len(edges) <= 19 + 2


def test_the_same_weak_edge_stays_among_many_links_and_goes_among_none():
    chain = td.Structure.from_edges(itertools.pairwise(range(30)))
    weak = torch.full((30, 30), 3.0)  # Bonferroni's bar is log(435) = 6.1
    assert len(credible_edges(chain, weak / 100, 100.0)) == 29
    lone = torch.full((30, 30), -0.5)  # the mean evidence of an independent pair
    lone.diagonal(1)[:] = lone.diagonal(-1)[:] = 0.1
    lone[0, 1] = lone[1, 0] = 3.0
    assert credible_edges(chain, lone / 100, 100.0) == []


def test_a_required_arrow_needs_no_evidence():
    limits = td.Constraints(required=[(3, 7)])
    assert (3, 7) in td.learn_structure(torch.randint(2, (500, 20)), constraints=limits).edges


@pytest.mark.parametrize("constraints", [None, td.Constraints(required=[(0, 5), (1, 5)], max_complexity=60)])
def test_a_search_cut_short_at_any_moment_is_valid_and_no_lighter_than_the_tree(monkeypatch, constraints):
    rows = read_rows(torch.randn(500, 8) @ torch.randn(8, 8), [], None)[0]
    edges, scorer = edge_gains(rows, "gaussian", "auto"), family_scorer(rows, None, rows, "auto", None)
    weights = []
    for deadline in -1, 3, 10, 30, math.inf:
        ticks = itertools.count()
        for module in arrows, networks:
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=ticks.__next__))
        problem = networks.Problem(rows.schema, edges.gains, lambda: scorer, edges.charge, constraints)
        found = problem.solve(3, 0, deadline=deadline)
        assert next(ticks) < deadline + 20  # each loop asks once more, and ends
        assert found.max_parents <= 3
        assert found == problem.tree if constraints is None and deadline < 0 else len(found.edges) >= 7
        assert constraints is None or set(constraints.required) <= set(found.edges)
        weights.append(problem.scores.totals(found)[0])
    assert min(weights) == weights[0] < weights[-1]


def test_few_independent_columns_seldom_get_an_edge():
    assert sum(len(td.learn_structure(torch.randn(500, 6), factor="gaussian").edges) for _ in range(40)) < 16
