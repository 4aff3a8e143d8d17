"""Rules and cycles in the core, against enumeration of the model's own scores."""

import itertools
import math

import pytest
import torch

import tree_density as td
from tree_density.domain import Cycle
from tree_density.randomness import seeded
from tree_density.rules import Rule
from tree_density.schema import Schema

WHOLE = td.Domain(0, 9, step=1)


def at_most(small, large):
    return Rule(((large, 1), (small, -1)))


def total(first, second, whole):
    return Rule(((first, 1), (second, 1), (whole, -1)), is_identity=True)


def untrained(rules, domains, factor="flow", components=1):
    schema = Schema((0,) * len(domains)).with_domains(dict(enumerate(domains))).with_rules(rules)
    with seeded(0):
        structure = td.Structure.from_edges(schema.arrows, len(domains))
        model = td.TreeDensity(structure, discrete=schema, factor=factor, components=components).double()
    model.set_units(torch.full((len(domains),), 3.0).double(), 2 + torch.arange(len(domains)).double() / 3)
    return model.requires_grad_(False)


def every_row(size):
    return torch.tensor(list(itertools.product(range(10), repeat=size)), dtype=torch.float64)


def holds(rule, rows):
    value = sum(weight * rows[:, node] for node, weight in rule.terms) + rule.constant
    return value.abs() < 1e-9 if rule.is_identity else value > -1e-9


CASES = {
    "chain": ([at_most(0, 1), at_most(1, 2)], [WHOLE] * 3),
    "two rules on one node": ([at_most(0, 2), at_most(1, 2), Rule(((0, 2), (2, -1)), 1)], [WHOLE] * 3),
    "a bounded sum": ([total(0, 1, 2)], [WHOLE, WHOLE, td.Domain(4, 8, step=1)]),
    "a sum in an order": ([total(0, 1, 2), at_most(2, 3), at_most(1, 0)], [WHOLE] * 4),
    "a sum and a difference": ([total(0, 1, 2), total(1, 3, 0)], [WHOLE] * 4),
    "atoms": ([at_most(0, 1)], [td.Domain(0, 9, step=1, atoms=[0, 5]), td.Domain(0, 9, step=1, atoms=[3])]),
}


@pytest.mark.parametrize("components", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_scores_sum_to_one_and_draws_follow_them(case, components):
    rules, domains = CASES[case]
    f, rows = untrained(rules, domains, components=components)(), every_row(len(domains))
    masses, is_allowed = f.log_prob(rows).exp(), torch.stack([holds(rule, rows) for rule in rules]).all(0)
    assert masses[is_allowed].sum() == pytest.approx(1, abs=1e-5)
    assert masses[~is_allowed].sum() < 1e-5
    with seeded(0):
        draws = f.sample((20_000,))
    assert all(holds(rule, draws).all() for rule in rules)
    places = (draws @ 10 ** torch.arange(len(domains)).flip(0).double()).long()
    assert (places.bincount(minlength=len(rows)) / len(draws) - masses).abs().max() < 0.012


@pytest.mark.parametrize("case", CASES)
def test_queries_give_the_evidence_and_the_posterior_mean(case):
    rules, domains = CASES[case]
    f, rows = untrained(rules, domains)().with_tolerance(0.03), every_row(len(domains))
    masses = f.log_prob(rows).exp()
    is_shown = torch.tensor(list(itertools.product([False, True], repeat=len(domains))))
    x = rows[masses.argmax()].where(is_shown, math.nan)
    agreeing = masses * ((rows == x[:, None]) | ~is_shown[:, None]).all(2)
    with seeded(0):
        assert f.log_prob(x).exp().tolist() == pytest.approx(agreeing.sum(1).tolist(), rel=0.06)
        assert (f.condition(x).mean - agreeing @ rows / agreeing.sum(1, keepdim=True)).abs().max() < 0.15


def test_a_continuous_order_integrates_to_one_beside_an_atom():
    f = untrained([at_most(0, 1)], [td.Domain(0, atoms=[0]), td.Domain(0, 6, atoms=[0])], "gaussian")()
    points, width = (torch.arange(600).double() + 0.5) / 100, 0.01
    small, large = torch.cartesian_prod(points, points).T
    inside = f.log_prob(torch.stack([small, large], 1)).exp() * torch.where(small == large, 0.5, 1) * width**2
    on_edge = f.log_prob(torch.stack([0 * points, points], 1)).exp() * width
    corner = f.log_prob(torch.zeros(2).double()).exp()
    assert inside.sum() + on_edge.sum() + corner == pytest.approx(1, abs=0.003)
    with seeded(0):
        assert (f.sample((20_000,)) == 0).all(1).double().mean() == pytest.approx(float(corner), abs=0.012)


def test_a_solved_continuous_cell_has_its_jacobian():
    rule = Rule(((0, 1), (1, 4), (2, -1)), is_identity=True)
    model = untrained([rule], [td.Domain()] * 3, "gaussian")
    totals = torch.linspace(-80, 110, 1901).double()
    scores = model().log_prob(torch.stack([0 * totals + 1, totals * math.nan, totals], 1))
    first = torch.distributions.Normal(3.0, 2.0).log_prob(torch.tensor(1.0)).exp()
    assert scores.exp().sum() * 0.1 == pytest.approx(float(first), rel=1e-3)


@pytest.mark.parametrize("factor", ["flow", "gaussian"])
def test_a_cycle_keeps_its_shares_in_scores_and_draws(factor):
    cycle = Cycle(-0.5, 7, (1, 2, 1, 3, 1, 0, 0))
    model = untrained([], [td.Domain(step=1, cycle=cycle)], factor)
    model.set_units(torch.tensor([20.0]).double(), torch.tensor([30.0]).double())
    days = torch.arange(-1400, 1400).double()[:, None]
    masses = model().log_prob(days).exp().view(-1, 7).sum(0)
    assert masses.tolist() == pytest.approx([share / 8 for share in cycle.shares], abs=1e-3)
    with seeded(0):
        weekdays = (model().sample((20_000,))[:, 0] % 7).long().bincount(minlength=7) / 20_000
    assert not weekdays[5:].any()
    assert weekdays.tolist() == pytest.approx(masses.tolist(), abs=0.012)
