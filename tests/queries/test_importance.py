"""Importance sampling against linear Gaussians' closed forms, and against sums over a grid."""

import math

import pytest
import torch
from torch.testing import assert_close

import tree_density as td
from tests.helpers import shaken, with_gaps
from tests.queries.test_quadrature import DIAMOND, Disguised, WithoutQuantiles
from tree_density.queries import choice, importance
from tree_density.queries.query import Query
from tree_density.randomness import seeded

NAN = math.nan


def twins(edges, noise, family=Disguised, components=1):
    exact = shaken(td.TreeDensity(edges, factor="gaussian", components=components), 0.4).requires_grad_(False)
    for group in exact.groups:
        group.factor.log_scale.bias[(group.parents < len(exact.structure)).any(1)] = math.log(noise)
    disguised = td.TreeDensity(edges, factor=family, components=components).double().requires_grad_(False)
    disguised.load_state_dict(exact.state_dict())
    return exact(), disguised()


def band(size, parents):
    return [(node - back, node) for node in range(parents, size) for back in range(1, parents + 1)]


@pytest.mark.parametrize(
    ("size", "parents", "noise", "components"), [(10, 2, 0.1, 1), (40, 4, 0.1, 1), (20, 3, 0.5, 1), (10, 2, 0.2, 4)]
)
def test_scores_from_64_draws_are_unbiased_and_within_the_stated_error(size, parents, noise, components):
    exact, f = twins(band(size, parents), noise, components=components)
    x, stated = with_gaps(exact.sample((300,)), 0.3), []
    errors = f.with_tolerance(0.1, max_draws=64, report=stated.append).log_prob(x) - exact.log_prob(x)
    assert abs(errors.mean()) < 0.02
    assert errors.abs().quantile(0.95) < max(stated) < 0.6


def test_independent_groups_are_weighted_apart():
    exact, f = twins([(4 * k + a, 4 * k + b) for k in range(30) for a, b in DIAMOND], 0.5, WithoutQuantiles)
    x = exact.sample((100,))
    x[:, ::4] = NAN
    f = f.with_tolerance(0.05, max_draws=256, report=lambda _: None)
    assert abs((f.log_prob(x) - exact.log_prob(x)).mean()) < 0.15
    truth = exact.condition(x)
    assert ((f.condition(x).mean - truth.mean) / truth.stddev)[:, ::4].std() < 0.12
    assert ((f.condition(x).sample() - truth.mean) / truth.stddev)[:, ::4].std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("most_summed", [1, 16])
def test_a_mixture_meets_its_tolerance_summed_or_sampled(most_summed, monkeypatch):
    monkeypatch.setattr(choice, "_MOST_SUMMED", most_summed)
    exact, f = twins(DIAMOND, 0.7, components=3)
    x, f = with_gaps(exact.sample((100,)), 0.4), f.with_tolerance(0.05)
    assert ((f.log_prob(x) - exact.log_prob(x)).abs() < 0.05).double().mean() > 0.9
    assert_close(f.component_probabilities(x), exact.component_probabilities(x), atol=0.05, rtol=0)


@torch.no_grad()
def test_flows_with_a_discrete_parent_and_a_context_match_sums_over_a_grid():
    f = shaken(td.TreeDensity(DIAMOND, discrete={0: 3}, context_size=1), 0.15)(torch.randn(2, 1).double())
    line, one = torch.linspace(-15, 15, 3000).double(), torch.ones(1).double()
    grid = torch.cartesian_prod(torch.arange(3).double(), line, one, -one)
    joint, x = f.log_prob(grid[:, None]), torch.tensor([NAN, NAN, 1, -1])
    f = f.with_tolerance(0.02)
    assert_close(f.log_prob(x), joint.logsumexp(0) + line.diff()[0].log(), atol=0.03, rtol=0)
    assert_close(f.condition(x).mean, joint.softmax(0).T @ grid, atol=0.04, rtol=0)


def test_the_backward_pass_of_a_seeded_estimate_sees_the_same_draws(monkeypatch):
    f = twins(DIAMOND, 0.5, WithoutQuantiles)[1].with_tolerance(0.01, max_draws=8, report=lambda _: None)

    def gradient():
        last = torch.ones(1, dtype=torch.float64, requires_grad=True)
        with seeded(0):
            score = f.log_prob(torch.cat([torch.full((3,), NAN), last]))
        return torch.autograd.grad(score, last)

    recomputed = gradient()
    monkeypatch.setattr(importance, "recomputed", lambda function, *arguments: function(*arguments))
    assert_close(recomputed, gradient())


@pytest.mark.parametrize("components", [1, 2])
@pytest.mark.parametrize(("parents", "draws_directly"), [(1, True), (2, True), (5, False)])
def test_a_rough_query_samples_where_elimination_is_dear(parents, draws_directly, components):
    levels = dict.fromkeys(range(12), 3)
    f = shaken(td.TreeDensity(band(12, parents), discrete=levels, components=components), 0.7)()
    x = with_gaps(f.sample((200,)), 0.3)
    query = Query(f.factorisation, x, None, importance.Tolerance(0.1, 64, lambda _: None))
    assert query.roughly().draws_directly == draws_directly and query.draws_directly
    assert (query.roughly().row_cost == query.row_cost) == draws_directly
    assert abs((query.roughly().log_evidence() - f.log_prob(x)).mean()) < (1e-9 if draws_directly else 0.03)
