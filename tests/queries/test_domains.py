"""Queries on variables with bounds, grids and atoms, against sums over their values."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tree_density as td
from tests.factors.test_recorded import Logistic
from tests.helpers import BRIEF, mean_score, shaken, with_gaps
from tree_density.queries.gibbs import Gibbs

NAN = math.nan
DOMAINS = [
    td.Domain(0, step=1),
    td.Domain(-1, 1.2, step=0.5, atoms=[0, 0.3]),
    td.Domain(-0.5, step=0.05, atoms=[0]),
    td.Domain(step=0.01),
    td.Domain(0.5, 3),
    td.Domain(high=0.5, atoms=[0.5, -1]),
]
PAIRS = [(0, 2), (2, 1), (4, 0), (1, 5), (5, 4)]


def values_of(domain, reach=12, count=1500):
    """Values, and their measures."""
    low, high = max(domain.ends[0], -reach), min(domain.ends[1], reach)
    step = domain.step or (high - low) / count
    values = torch.arange(low + (0 if domain.step else step / 2), high + step / 4, step, dtype=torch.float64)
    stray = [atom for atom in domain.atoms if (values - atom).abs().min() > 1e-9]
    measures = torch.cat([torch.full_like(values, step), values.new_ones(len(stray))])
    return torch.cat([values, values.new_tensor(stray)]), measures


@torch.no_grad()
def enumerate_rows(f, row, domains, **options):
    """Every completion of a row, and its mass."""
    (open_,) = row.isnan().nonzero(as_tuple=True)
    values, measures = zip(*(values_of(domains[node], **options) for node in open_.tolist()), strict=True)
    points = torch.cartesian_prod(*values).view(-1, len(open_))
    rows = row.double().repeat(len(points), 1).index_copy(1, open_, points)
    return rows, f.log_prob(rows).double().exp() * torch.cartesian_prod(*measures).view(len(rows), -1).prod(1)


def assert_frequencies(drawn, rows, shares, atol):
    for cut in drawn.quantile(drawn.new_tensor([0.1, 0.5, 0.8]), 0, interpolation="lower") + 1e-4:
        assert_close((drawn < cut).double().mean(0), shares @ (rows < cut).double(), atol=atol, rtol=0)


def check(f, row, domains, atol=0.01, draws=4000, **options):
    rows, masses = enumerate_rows(f, row, domains, **options)
    given, shares = f.condition(row), masses / masses.sum()
    mean = shares @ rows
    spread = (shares @ (rows - mean).square()).sqrt()
    assert f.log_prob(row).item() == pytest.approx(masses.sum().log().item(), abs=atol)
    assert ((given.mean - mean).abs() <= 2 * atol * spread + 1e-4).all()
    assert_close(given.variance.sqrt().double(), spread, rtol=4 * atol, atol=1e-3)
    drawn = given.sample((draws,))
    assert f.log_prob(drawn).isfinite().all()
    assert_frequencies(drawn, rows, shares, 0.025 + atol)
    return rows


@pytest.mark.parametrize("factor", ["gaussian", "neural", "flow", Logistic])
@pytest.mark.parametrize("domain", DOMAINS, ids=str)
def test_a_missing_cell_is_summed_over_its_domain(factor, domain):
    f = shaken(td.TreeDensity([(0, 1), (1, 2)], factor=factor, domains={1: domain}), 0.1)()
    row = torch.tensor([0.4, NAN, 0.8])
    rows = check(f, row, {1: domain}, reach=20)
    assert f.log_prob(f.condition(row).mode) > f.log_prob(rows).max() - 1e-3


@pytest.mark.parametrize("components", [1, 2])
@pytest.mark.parametrize("pair", PAIRS)
def test_linked_missing_cells_are_summed_together(pair, components):
    domains = {0: DOMAINS[pair[0]], 1: DOMAINS[pair[1]], 2: DOMAINS[0]}
    model = td.TreeDensity([(0, 1), (1, 2)], factor="gaussian", domains=domains, components=components, context_size=1)
    check(shaken(model, 0.3)(torch.tensor([0.3])), torch.tensor([NAN, NAN, 1.0]), domains, count=200)


def in_other_units(model):
    size = len(model.loc)
    model.set_units(torch.full((size,), 0.4), torch.full((size,), 1.3))
    return model


def network(domains, factor="gaussian"):
    return shaken(in_other_units(td.TreeDensity([(0, 1), (0, 2), (1, 2)], factor=factor, domains=domains)), 0.3)


@pytest.mark.parametrize("pair", PAIRS)
def test_importance_sampling_keeps_to_the_domains(pair):
    domains = {0: DOMAINS[pair[0]], 1: DOMAINS[pair[1]]}
    check(network(domains)().with_tolerance(0.015), torch.tensor([NAN, NAN, 2.0]), domains, atol=0.025, count=200)


@pytest.mark.parametrize("is_inferred", [False, True])
@pytest.mark.parametrize("pair", PAIRS)
def test_gibbs_sampling_finds_the_posterior_from_off_the_domains(pair, is_inferred):
    domains = {node: replace(DOMAINS[number], is_inferred=is_inferred) for node, number in enumerate(pair)}
    model, row = network(domains), torch.tensor([NAN, NAN, 1.0])
    view, (rows, masses) = model.factorisation(), enumerate_rows(model(), row, domains, count=200)
    gibbs, columns = Gibbs(view, np.arange(2)), view.columns(row.nan_to_num(3.333).expand(2000, -1))[:-1]
    for _ in range(25):
        columns = gibbs.sweep(columns, row.isnan()[:, None].expand_as(columns), None)
    assert view.domains.contains(columns).all()
    assert_frequencies(view.rows(columns), rows, masses / masses.sum(), 0.045)


@pytest.mark.parametrize("kind", ["tree", "mixture", "network"])
@pytest.mark.parametrize("domain", DOMAINS, ids=str)
def test_a_marginal_lies_on_its_domain(domain, kind):
    edges = [(0, 1), (1, 2)] + [(0, 2)] * (kind == "network")
    model = td.TreeDensity(edges, factor="gaussian", domains={1: domain}, components=1 + (kind == "mixture"))
    f, row = shaken(in_other_units(model), 0.3).float()().with_tolerance(0.01), torch.tensor([0.4, NAN, 0.8])
    rows, masses = enumerate_rows(f, row, {1: domain})
    marginal, values, shares = f.condition(row).marginal(1), rows[:, 1], masses / masses.sum()
    cuts = torch.cat([values[:: len(values) // 40 + 1], values.new_tensor([-99, -0.01, 0, 0.29, 0.3, 0.5, 99])])
    assert_close(marginal.cdf(cuts).double(), shares @ (values[:, None] <= cuts + 1e-9).double(), atol=0.01, rtol=0)
    likely = shares.argmax()
    mass = marginal.log_prob(values[likely]).exp() * values_of(domain)[1][likely]
    assert mass.item() == pytest.approx(shares[likely].item(), rel=0.02)
    assert marginal.mean.item() == pytest.approx((shares @ values).item(), abs=0.02)
    draws = marginal.sample((4000,))
    assert marginal.support.check(draws).all() and marginal.support.is_discrete == bool(domain.step)
    assert_frequencies(draws[:, None], values[:, None], shares, 0.035)


def test_a_cell_outside_its_declared_domain_is_impossible():
    f, rows = network({0: DOMAINS[0]})().with_tolerance(0.1), torch.tensor([[2, NAN, 1], [2.5, NAN, 1]])
    assert f.log_prob(rows).isfinite().tolist() == f.support.check(rows).tolist() == [True, False]
    with pytest.raises(ValueError, match=r"column 0 of x holds 2\.5 in row 1, which is outside its domain"):
        f.condition(rows)
    assert network({0: replace(DOMAINS[0], is_inferred=True)})().with_tolerance(0.1).log_prob(rows).isfinite().all()


@pytest.mark.parametrize("domain", DOMAINS, ids=str)
def test_the_gradient_of_a_score_is_that_of_the_sum(domain):
    model = shaken(td.TreeDensity([(0, 1), (1, 2)], factor="gaussian", domains={1: domain}), 0.3)
    row, (values, measures) = torch.tensor([0.4, NAN, 0.8]).double(), values_of(domain)
    summed = (model().log_prob(row.where(~row.isnan(), values[:, None])) + measures.log()).logsumexp(0)
    gradients = (torch.autograd.grad(score, list(model.parameters())) for score in (model().log_prob(row), summed))
    assert_close(*gradients, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("top", [5, 300])
def test_a_count_with_many_zeros_is_found_from_a_sharp_child(top):
    rate = torch.rand(400)
    count = torch.poisson(top * rate) * (torch.rand(400) < 0.3)
    x, domains = torch.stack([rate, count, count + 0.2 * torch.randn(400)], 1), {1: td.Domain(0, step=1, atoms=[0])}
    f = td.fit(x, structure=[(0, 1), (1, 2)], domains=domains, training=BRIEF)()
    rows = x[:30].index_fill(1, torch.tensor(1), NAN)
    for row, score in zip(rows, f.log_prob(rows).tolist(), strict=True):
        assert score == pytest.approx(enumerate_rows(f, row, domains, reach=1000)[1].sum().log().item(), abs=0.003)
    assert (f.condition(rows).query.on_coarse_grids().best_values()[0] - x[:30]).abs().mean() < 0.05


@pytest.mark.parametrize("noise", [1, 0.003])
def test_a_fine_grid_answers_as_the_real_line_does(noise):
    x = (1000 * torch.randn(500, 4) * torch.tensor([1, noise, noise, noise])).cumsum(1).round(decimals=2)
    options = {"structure": [(0, 1), (1, 2), (2, 3)], "factor": "gaussian"}
    real = td.fit(x, **options)
    cents = td.TreeDensity(**options, domains=td.Domain(step=0.01))
    cents.set_units(real.loc, real.scale)
    for own, plain in zip(cents.groups, real.groups, strict=True):
        own.factor.base.load_state_dict(plain.factor.state_dict())
    rows = x[:8].index_fill(1, torch.tensor([1, 2]), NAN)
    assert_close(cents().log_prob(rows), real().log_prob(rows), atol=0.01, rtol=0)
    draws = cents().condition(rows).sample((500,))
    assert cents().support.check(draws).all()
    assert_close(draws.std(0), real().condition(rows).variance.sqrt(), atol=0.01, rtol=0.15)


@pytest.mark.parametrize("edges", [[(0, 1), (1, 2)], [(0, 1), (1, 2), (0, 2)]])
def test_constant_and_ordered_columns_are_answered_beside_others(edges):
    x = torch.stack([torch.full((200,), 3.0), torch.randint(4, (200,)).float(), torch.rand(200)], 1)
    domains = {0: td.Domain(0, step=1), 1: td.Domain(0, 3, step=1), 2: td.Domain(0, 1)}
    f = td.fit(x, structure=edges, discrete={1: 4}, domains=domains, training=BRIEF)().with_tolerance(0.02)
    given = f.condition(torch.tensor([NAN, NAN, 0.5]))
    whole = torch.tensor([[3, code, 0.5] for code in range(4)])
    assert_close(given.marginal(1).probs, f.log_prob(whole).softmax(0), atol=0.02, rtol=0)
    rows = torch.cat([given.sample((50,)), given.mode[None], f.sample_sites()[None]])
    assert (rows[:, 0] == 3).all() and f.support.check(rows).all() and given.marginal(0).icdf(0.5) == 3


@pytest.mark.parametrize(
    "options", [{"structure": [(0, 1), (1, 2)]}, {"structure": [(0, 1), (1, 2), (0, 2)]}, {"components": 2}], ids=str
)
def test_a_fit_with_missing_cells_is_near_that_to_whole_rows(options):
    z = torch.randn(2000, 3).cumsum(1)
    x = torch.stack([z[:, 0].abs(), (2 * z[:, 1]).round().clamp(min=0), (z[:, 2] * 10).round(decimals=2)], 1)
    x[:, 2] *= torch.rand(2000) < 0.7
    domains = {0: td.Domain(0), 1: td.Domain(0, step=1), 2: td.Domain(step=0.01, atoms=[0])}
    whole, partial = (
        td.fit(rows, factor="gaussian", domains=domains, training=td.Training(max_steps=100), **options)
        for rows in (x[:1000], with_gaps(x[:1000], 0.3))
    )
    assert mean_score(partial, x[1000:]) > mean_score(whole, x[1000:]) - 0.1
