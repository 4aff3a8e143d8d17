import itertools
import math

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mutual_info_score

import tree_density as td
from tests.helpers import BRIEF, chain, code_chain, gaussian_chain, mean_score, mixed_rows, undirected
from tree_density.search.branching import maximum_branching


def entropy(x, columns):
    counts = x[:, list(columns)].unique(dim=0, return_counts=True)[1].double() if columns else torch.ones(1)
    return -(counts / counts.sum() * (counts / counts.sum()).log()).sum().item()


def weight(x, structure):
    return sum(
        entropy(x, [i]) + entropy(x, parents) - entropy(x, [i, *parents]) for i, parents in enumerate(structure.parents)
    )


def dependent_codes(levels, rows=400):
    scores = torch.randn(rows, len(levels)) @ torch.randn(len(levels), len(levels))
    return (torch.special.ndtr(scores / scores.std(0)) * torch.tensor(levels) * 0.999).long()


@given(st.integers(1, 14), st.sampled_from([3, 1000]), st.booleans())
def test_branching_equals_networkx(size, values, symmetric):
    weights = torch.randint(-1, values, (size, size)).double().cpu().numpy()
    weights = np.where(torch.rand(size, size).cpu().numpy() < 0.3, -np.inf, weights + symmetric * weights.T)
    arrows = [(p, c, {"weight": weights[c, p]}) for c, p in itertools.permutations(range(size), 2) if weights[c, p] > 0]
    parents = maximum_branching(weights, np.zeros(size))
    found = td.Structure([() if parent < 0 else (parent,) for parent in parents])
    assert sum(weights[c, p] for p, c in found.edges) == nx.maximum_branching(nx.DiGraph(arrows)).size("weight")


@given(st.permutations(range(4)), st.integers(0, 2), st.integers(0, 5), st.booleans())
def test_constrained_tree_is_the_best_of_all(order, required, forbidden, ordered):
    x = dependent_codes([2, 3, 2, 4]).double()
    arrows = [
        tuple(pair) for pair in torch.tensor(list(itertools.permutations(range(4), 2)))[torch.randperm(12)].tolist()
    ]
    must = [(order[0], order[3]), (order[1], order[2])][:required]
    never = [arrow for arrow in arrows if arrow not in must][:forbidden]
    information = td.mutual_information(x)

    def obeys(edges):
        forward = all(order.index(p) < order.index(c) for p, c in edges)
        return set(must) <= set(edges) and not set(never) & set(edges) and (forward or not ordered)

    forests = ([(p, c) for c, p in enumerate(choice) if p != c] for choice in itertools.product(range(4), repeat=4))
    best = max(
        sum(information[e] for e in edges)
        for edges in forests
        if obeys(edges) and nx.is_directed_acyclic_graph(nx.DiGraph(edges))
    )
    limits = td.Constraints(required=must, forbidden=never, order=order if ordered else None)
    found = td.learn_structure(x, constraints=limits, penalty="none")
    assert obeys(found.edges)
    assert float(sum(information[edge] for edge in found.edges)) == pytest.approx(float(best))


@given(
    st.lists(st.sampled_from([2, 2, 3, 5]), min_size=2, max_size=7),
    st.integers(2, 4),
    st.sampled_from(["none", "aic", "bic"]),
)
def test_network_is_never_lighter_than_the_tree_and_its_report_is_the_plug_in(levels, limit, penalty):
    x = dependent_codes(levels)
    model = td.fit(x, max_parents=limit, penalty=penalty, smoothing=0)
    assert model.structure.max_parents <= limit
    assert weight(x, model.structure) >= weight(x, td.learn_structure(x, penalty=penalty)) - 1e-6
    lines = td.report(model, x)
    assert lines.weight == pytest.approx(weight(x, model.structure), abs=1e-9)
    assert sum(line.cross_entropy for line in lines.nodes) == pytest.approx(-mean_score(model, x), abs=1e-5)


def test_whole_weights_are_repeats():
    x, weights = dependent_codes([2, 3, 2, 2, 3]), torch.randint(1, 6, (400,))
    weighted = td.learn_structure(x, max_parents=3, weights=weights)
    repeated = x.repeat_interleave(weights, 0)
    assert weight(repeated, weighted) == pytest.approx(
        weight(repeated, td.learn_structure(repeated, max_parents=3)), abs=2e-3
    )


@pytest.mark.parametrize(("kind", "factor"), [("codes", "flow"), ("linear", "gaussian"), ("linear", "flow")])
@pytest.mark.parametrize("limit", [2, "auto"])
def test_collider_is_found(kind, factor, limit):
    x = torch.randn(5, 4000).T
    x[:, 2] = 0.5 * x[:, 2] + x[:, :2].sum(1)
    x[:, 3] += x[:, 2]
    found = td.learn_structure(x > 0 if kind == "codes" else x, max_parents=limit, factor=factor, penalty="bic")
    assert undirected(found) >= {(0, 2), (1, 2), (2, 3)}
    if factor == "flow" and kind == "linear":  # its scores differ between equivalent structures, by noise
        assert found.parents[2] == (0, 1) or (0, 1) in undirected(found)
    else:
        assert found.parents[2] == (0, 1)
    assert not any(4 in edge for edge in found.edges)
    assert factor == "flow" or len(found.edges) == 3


@pytest.mark.parametrize("limit", [2, "auto"])
def test_curved_links_to_several_parents_are_fitted(limit):
    x = torch.randn(8000, 3)
    x[:, 2] = 0.5 * x[:, 2] + x[:, :2].square().sum(1)
    assert mean_score(td.fit(x[:4000], max_parents=limit), x[4000:]) > -3.7  # the truth is -3.56, a tree -4.0


def test_parent_of_the_spread_is_found():
    x = torch.randn(3000, 3)
    x[:, 2] = 3 * x[:, 0] + x[:, 1].mul(0.5).exp() * x[:, 2]
    assert td.learn_structure(x, max_parents=2, penalty="bic", constraints=td.Constraints(order=range(3))).edges == (
        (0, 2),
        (1, 2),
    )


@pytest.mark.parametrize("factor", ["gaussian", "neural", "flow"])
def test_mixed_network_beats_the_tree(factor):
    x = mixed_rows(4000)
    x[:, 2] += 3 * (extra := torch.randint(2, (4000,)))
    train, test = torch.cat([x, extra[:, None]], 1).chunk(2)
    tree, network = (td.fit(train, max_parents=limit, factor=factor, training=BRIEF) for limit in (1, 3))
    assert mean_score(network, test) > mean_score(tree, test) + 0.15


def test_network_given_a_context():
    label, x = torch.randint(2, (3000, 1)), torch.randn(3000, 4)
    x[:, 2] += x[:, 0] + x[:, 1]
    for rows in x + 2 * label, (x + label > 0.5) & (label >= 0):
        found = td.learn_structure(rows, context=label, max_parents=2, penalty="bic", factor="gaussian")
        assert found.edges == ((0, 2), (1, 2))


def test_tree_augmented_naive_bayes_is_the_best_conditional_tree():
    x = dependent_codes([3, 2, 2, 3, 2, 2, 4], 1000)
    classes = [x[x[:, 0] == label].cpu() for label in range(3)]
    graph = nx.Graph()
    for i, j in itertools.combinations(range(1, 7), 2):
        graph.add_edge(
            i, j, weight=sum(len(rows) / 1000 * mutual_info_score(rows[:, i], rows[:, j]) for rows in classes)
        )
    naive = [(0, feature) for feature in range(1, 7)]
    found = td.learn_structure(x, max_parents=2, constraints=td.Constraints(required=naive), penalty="none")
    assert undirected(found) == set(naive) | {tuple(sorted(edge)) for edge in nx.maximum_spanning_tree(graph).edges}


@pytest.mark.parametrize("budget", [6, 8, 11, 17, 40, 63])
def test_budget_is_kept_and_used(budget):
    x = dependent_codes([2] * 6, 3000)
    model = td.fit(x, max_parents=5, constraints=td.Constraints(max_complexity=budget), penalty="none")
    assert (
        budget // 2
        < sum(2 ** len(parents) for parents in model.structure.parents)
        == td.report(model).complexity
        <= budget
    )
    information = td.mutual_information(x)
    heaviest = sorted((information[edge].item() for edge in td.chow_liu(information).edges), reverse=True)
    assert weight(x, model.structure) >= sum(heaviest[: budget - 6]) - 1e-5


@pytest.mark.parametrize("limit", [1, 3])
def test_predicate_sees_the_structure_so_far(limit):
    x = torch.randn(500, 1) + 0.5 * torch.randn(500, 7)

    def one_child_each(structure, parent, child):
        return child != 4 and all(parent not in parents for parents in structure.parents)

    found = td.learn_structure(
        x, factor="gaussian", max_parents=limit, constraints=td.Constraints(allow=one_child_each)
    )
    assert len(found.edges) == len({parent for parent, _ in found.edges}) >= 5
    assert found.parents[4] == ()


@given(st.permutations(range(6)))
def test_network_obeys_arrows_and_order(order):
    x = torch.randn(300, 6) @ torch.randn(6, 6)
    limits = td.Constraints(required=[order[1:3], order[::5]], forbidden=[order[:2], order[3:5]], order=order)
    found = td.learn_structure(x, factor="gaussian", max_parents=3, constraints=limits)
    assert set(limits.required) <= set(found.edges) and not set(limits.forbidden) & set(found.edges)
    assert all(order.index(parent) < order.index(child) for parent, child in found.edges)


def test_trade_off_and_auto_see_overfitting():
    x = code_chain(300, [3] * 8)
    points = td.trade_off(x, [0, 1, 4], penalty="none")
    assert [point.complexity for point in points[:2]] == [16, 44]
    assert points[0].weight == 0 < points[1].weight < points[2].weight
    assert points[1].held_out > max(points[0].held_out, points[2].held_out)
    assert undirected(td.learn_structure(x, max_parents="auto", penalty="none")) == set(chain(8))


@pytest.mark.parametrize("factor", ["gaussian", "flow"])
@pytest.mark.parametrize("shape", [(2, 3), (6, 30), (40, 1), (60, 4)])
@pytest.mark.parametrize(
    "options", [{"max_parents": "auto"}, {"max_parents": 9, "penalty": "none"}, {"max_parents": 0}]
)
def test_awkward_data_gives_valid_networks(factor, shape, options):
    x = gaussian_chain(*shape)
    x = torch.cat([x, x[:, :1], x.sum(1, keepdim=True), torch.full_like(x[:, :1], 0.5), x[:, :1] > 0], 1)
    for rows in x, x[:, :-1], x > 0:
        f = td.fit(rows, factor=factor, training=td.Training(max_steps=2), **options)()
        assert math.isfinite(f.log_prob(rows).sum().item() + f.log_prob(f.sample((5,))).sum().item())


@pytest.mark.parametrize("x", [torch.randn(60, 1), torch.randint(3, (60, 1))])
def test_one_variable_has_no_edges(x, device):
    assert td.fit(x.to(device), max_parents="auto", training=BRIEF).structure.edges == ()
    assert [point.weight for point in td.trade_off(x.to(device), [0, 2], training=BRIEF)] == pytest.approx(
        [0, 0], abs=1e-9
    )


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"required": [(0, 1)], "forbidden": [(0, 1)]}, r"\(0, 1\) is both required and forbidden"),
        ({"required": [(0, 1), (1, 0)]}, "cycle"),
        ({"required": [(1, 0)], "order": [0, 1, 2]}, "against the order"),
        ({"required": [(0, 2), (1, 2)]}, "node 2 has 2 required parents, but max_parents is 1"),
        ({"forbidden": [(0, 3)]}, "out of range"),
        ({"order": [0, 1]}, "order must list"),
        ({"order": [0, 1, 1]}, "order must list"),
        ({"max_complexity": 2}, "max_complexity is 2"),
        ({"required": [(0, 1)], "allow": lambda *_: False}, "allow refuses"),
    ],
)
def test_contradictions_are_named(limits, message):
    with pytest.raises(ValueError, match=message):
        td.fit(code_chain(50, [2] * 3), constraints=td.Constraints(**limits))
