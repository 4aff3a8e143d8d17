"""Ranges and sets against enumeration, Gaussians' closed forms and finite differences."""

import math

import pytest
import torch
from torch.special import log_ndtr
from torch.testing import assert_close

import tree_density as td
from tests.factors.test_rules import CASES, every_row, untrained
from tests.helpers import all_rows, chain, shaken, with_gaps
from tests.queries.test_importance import twins
from tests.queries.test_quadrature import DIAMOND
from tree_density.queries.event import EmptyEvent

NAN = math.nan


def check_by_enumeration(f, rows, among, tolerance):
    centres = f.sample((8,))
    low, high = with_gaps(centres - 1, 0.5), with_gaps(centres + 1, 0.5)
    low[:, [*among]] = high[:, [*among]] = NAN
    is_inside = ~((rows < low[:, None]) | (rows > high[:, None])).any(2)
    for node, members in among.items():
        is_inside &= torch.isin(rows[:, node], torch.tensor(members))
    masses, event = f.log_prob(rows).exp() * is_inside, td.Event(low, high, among)
    assert_close(f.log_prob_of(event), masses.sum(1).log(), atol=tolerance, rtol=0)
    given = f.condition(event)
    assert_close(given.mean, masses @ rows / masses.sum(1, keepdim=True), atol=3 * tolerance, rtol=0)
    assert ((given.sample((5,))[:, :, None] == rows).all(3) & is_inside).any(2).all()


@pytest.mark.parametrize(("edges", "components"), [(chain(4), 1), (DIAMOND, 1), (DIAMOND, 2)])
def test_events_of_levels_are_exact(edges, components):
    levels = [5, 4, 4, 3]
    f = shaken(td.TreeDensity(edges, discrete=dict(enumerate(levels)), components=components), 1)()
    check_by_enumeration(f, all_rows(levels).double(), {1: [0, 3]}, 1e-9)


@pytest.mark.parametrize(("case", "among"), [("chain", {}), ("a bounded sum", {}), ("atoms", {1: [3, 9]})])
def test_events_on_grids_and_under_rules(case, among):
    rules, domains = CASES[case]
    check_by_enumeration(untrained(rules, domains)().with_tolerance(0.02), every_row(len(domains)), among, 0.04)


@pytest.mark.parametrize("noise", [1, 0.1])
@pytest.mark.parametrize("node", [0, 3])
def test_a_tail_of_one_in_a_million_has_its_probability_gradient_and_mean(node, noise):
    exact, f = twins(DIAMOND, noise)
    z, f = torch.tensor([1, 4.75], dtype=torch.float64, requires_grad=True), f.with_tolerance(0.01)
    low = (exact.mean + z[:, None] * exact.stddev).where(torch.arange(4) == node, NAN)
    found, expected = f.log_prob_between(low, None), log_ndtr(-z)
    assert_close(found, expected, atol=0.02, rtol=0)
    slope, hazard = (torch.autograd.grad(each.sum(), z)[0] for each in (found, expected))
    assert_close(slope, hazard, atol=0, rtol=0.05)
    mean = f.condition(td.Event(low.detach())).mean
    assert_close(((mean - exact.mean) / exact.stddev)[:, node], -hazard, atol=0.02, rtol=0)


def test_the_stated_error_covers_the_true_one_nineteen_times_in_twenty():
    (exact, f), stated = twins(DIAMOND, 0.3), []
    x = exact.sample((600,)).index_fill(1, torch.arange(3), NAN)
    f = f.with_tolerance(0.02)
    f.tolerance = f.tolerance._replace(report=stated.append)
    errors = (f.log_prob(x) - exact.log_prob(x)).abs()
    assert (errors <= torch.cat(stated)).double().mean() > 0.93
    assert torch.cat(stated).max() <= 0.02


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (td.Event([0, 2, NAN], [1, 1, NAN]), "variable 1 has an empty range, from 2 to 1"),
        (td.Event(among={0: []}), "variable 0 has an empty set"),
        (td.Event(among={0: [7]}), "variable 0 has no probability of being exactly 7"),
        (td.Event([0.2, NAN, NAN], [0.8, NAN, NAN]), "variable 0 has no possible value"),
    ],
)
def test_an_empty_event_names_its_variable(event, message):
    with pytest.raises(EmptyEvent, match=message):
        td.TreeDensity(chain(3), discrete={0: 3})().condition(event)
