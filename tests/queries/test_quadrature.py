"""Quadrature and Monte Carlo against closed forms, and against plain sums over fine grids."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import kstest
from torch.testing import assert_close

import tree_density as td
from tests.helpers import BRIEF, chain, gaussian_chain, mixed_rows, shaken, structures, with_gaps
from tree_density.factors.gaussian import LinearGaussian

NAN = math.nan


class Disguised(LinearGaussian):
    """A linear Gaussian that the library does not know to be one."""


class WithoutQuantiles(Disguised):
    """It allows no proposal over its noise, which leaves likelihood weighting."""

    def from_noise(self, noise, given):
        raise NotImplementedError

    to_noise = from_noise


def twins(structure, correlation=None, family=Disguised):
    exact = shaken(td.TreeDensity(structure, factor="gaussian"), 0.5)
    if correlation is not None:
        factor = exact.groups[0].factor.requires_grad_(False)
        factor.loc.weight.fill_(correlation), factor.loc.bias.zero_(), factor.log_scale.bias.zero_()
        factor.log_scale.bias[1:] = math.log1p(-(correlation**2)) / 2
    disguised = td.TreeDensity(structure, factor=family).double()
    disguised.load_state_dict(exact.state_dict())
    return exact, disguised


def assert_alike(exact, approximate, x):
    assert_close(approximate.log_prob(x), exact.log_prob(x), atol=0.01, rtol=0)
    theirs, ours = exact.condition(x), approximate.condition(x)
    assert ((ours.mean - theirs.mean).abs() <= 0.02 * theirs.stddev).all()
    assert_close(ours.stddev, theirs.stddev, atol=0, rtol=0.03)


@given(structures(largest=6, max_parents=1))
@settings(max_examples=12)
def test_quadrature_matches_the_closed_form(structure):
    exact, disguised = twins(structure)
    x = with_gaps(exact().sample((6,)), 0.6)
    assert_alike(exact(), disguised(), x)
    assert_close(disguised().condition(x).mode, exact().condition(x).mode, atol=1e-3, rtol=0)
    for model in exact, disguised:
        model().log_prob(x.index_fill(0, torch.tensor(0), 0)).sum().backward()
    assert_close(*([own.grad for own in model.parameters()] for model in (exact, disguised)), atol=0.02, rtol=0.01)


@pytest.mark.parametrize("correlation", [0.9, 0.999, 0.99999, 1 - 1e-12])
def test_strong_links_are_resolved(correlation):
    exact, disguised = twins(chain(5), correlation)
    patterns = torch.tensor([[1, 0, 1, 1, 1], [0, 0, 0, 0, 1], [1, 0, 0, 0, 1], [0, 0, 1, 0, 0], [0, 0, 0, 0, 0]])
    x = exact().sample((5,)).masked_fill(patterns == 0, NAN)
    assert_alike(exact(), disguised(), x)
    draws = disguised().condition(x).sample((4000,))
    expected = exact().condition(x).sample((4000,))
    assert_close(draws.diff().std(0), expected.diff().std(0), atol=0, rtol=0.1)
    assert_close(draws.std(0), expected.std(0), atol=0, rtol=0.1)


@pytest.mark.parametrize("far", [6, 50])
def test_evidence_far_in_the_tails(far):
    exact, disguised = twins(chain(4), 0.9)
    assert_alike(exact(), disguised(), torch.tensor([[NAN, NAN, NAN, far], [-far, NAN, NAN, far]]).double())


def test_a_wild_outlier_gets_a_score_of_the_right_size():
    x = torch.tensor([-1e4, NAN, NAN, 1e4])
    assert_close(*(model().log_prob(x) for model in twins(chain(4), 0.9)), atol=0, rtol=0.2)


def test_evidence_crosses_a_long_chain_of_missing_cells():
    exact, disguised = twins(chain(200), 0.995)
    x = torch.full((200,), NAN).double()
    x[-1] = 2
    with torch.no_grad():
        assert_alike(exact(), disguised(), x)


@pytest.fixture(scope="module", params=["neural", "flow"])
def curved(request):
    """The chain 0 -> 1 -> 2, in which 0 has two modes given the others."""
    torch.manual_seed(0)
    x = torch.randn(3000, 3).double()
    x[:, 1] = x[:, 0].square() + 0.3 * x[:, 1]
    x[:, 2] = (0.3 * x[:, 1] + 0.2 * x[:, 2]).exp()
    return td.fit(x, factor=request.param, structure=chain(3), training=td.Training(max_steps=300))()


@torch.no_grad()
def test_fitted_factors_match_a_fine_grid(curved):
    first, second = torch.linspace(-6, 6, 500).double(), torch.linspace(-3, 12, 600).double()
    cell = (first[1] - first[0]) * (second[1] - second[0])
    grid = torch.cartesian_prod(first, second, torch.tensor([2.0]).double())
    joint = curved.log_prob(grid)
    x = torch.tensor([NAN, NAN, 2])
    conditional, masses = curved.condition(x), joint.softmax(0)
    assert_close(curved.log_prob(x), joint.logsumexp(0) + cell.log(), atol=0.005, rtol=0)
    assert_close(conditional.mean, masses @ grid, atol=0.01, rtol=0)
    assert_close(conditional.variance, masses @ (grid - masses @ grid).square(), atol=1e-6, rtol=0.01)
    assert curved.log_prob(conditional.mode) >= joint.max() - 1e-6

    masses, marginal = masses.view(500, 600).sum(1), conditional.marginal(0)
    cumulative = masses.cumsum(0) - masses / 2
    assert_close(marginal.cdf(first), cumulative, atol=0.002, rtol=0)
    assert_close(marginal.log_prob(first[150:350:40]), (masses / first.diff()[0]).log()[150:350:40], atol=0.01, rtol=0)
    assert_close(marginal.cdf(marginal.icdf(cumulative)), cumulative)
    for draws in conditional.sample((20_000,))[:, 0], marginal.sample((20_000,)):
        assert len(draws.unique()) == 20_000
        assert kstest(marginal.cdf(draws).cpu(), "uniform").pvalue > 1e-3


@torch.no_grad()
def test_unconditional_moments_match_draws(curved):
    draws = curved.sample((100_000,))
    assert_close(curved.mean[:2], draws.mean(0)[:2], atol=0.02, rtol=0)
    assert_close(curved.marginal(2).icdf(0.5), draws[:, 2].median(), atol=0.01, rtol=0)


@pytest.mark.parametrize("factor", ["gaussian", "flow"])
@given(contexts=st.sampled_from([0, 1, 3]))
@settings(max_examples=3)
def test_mixed_trees_match_sums_over_a_grid(factor, contexts):
    rows = mixed_rows(1000)
    context = torch.randn(1000, 1).double() if contexts else None
    model = td.fit(rows, factor=factor, structure=chain(4), context=context, training=BRIEF)
    f = model(context[:contexts] if contexts else None)
    line = torch.linspace(-8, 12, 1000).double()
    grid = torch.cartesian_prod(torch.arange(3).double(), line, torch.ones(1).double(), torch.arange(2).double())
    joint = f.log_prob(grid[:, None]).expand(-1, 3)
    x = torch.tensor([NAN, NAN, 1, NAN]).expand(3, 4)
    assert_close(f.log_prob(x), joint.logsumexp(0) + line.diff()[0].log(), atol=0.005, rtol=0)
    assert_close(f.condition(x).mean, joint.softmax(0).T @ grid, atol=0.005, rtol=0)
    probabilities = joint.softmax(0).view(3, -1, 3).sum(1).T
    assert_close(f.condition(x).marginal(0).probs, probabilities, atol=0.005, rtol=0)
    draws = f.condition(x).sample((5000,))
    assert_close((draws[:, :, :1] == torch.arange(3)).double().mean(0), probabilities, atol=0.03, rtol=0)
    assert (f.log_prob(f.condition(x).mode) >= joint.amax(0) - 1e-6).all()


def test_scores_of_flows_with_missing_cells_have_true_gradients():
    model = shaken(td.TreeDensity(chain(3)), 0.05)

    def score(last):
        return model().log_prob(torch.cat([torch.full((2,), NAN), last]))

    assert torch.autograd.gradcheck(score, torch.ones(1, dtype=torch.float64, requires_grad=True), eps=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_duplicated_column_is_filled_from_its_twin(dtype):
    x = gaussian_chain(500, 2, dtype=dtype).exp()
    x = torch.cat([x, 2 * x[:, :1]], 1)
    f = td.fit(x, training=BRIEF)()
    draws = f.condition(with_gaps(x[:20], 0.5)).sample((5,))
    assert_close(draws[..., 2], 2 * draws[..., 0], atol=1e-4, rtol=1e-4)


DIAMOND = [(0, 1), (0, 2), (1, 3), (2, 3)]


def test_networks_refuse_to_estimate_unless_allowed():
    exact, disguised = twins(DIAMOND)
    x = torch.tensor([[NAN, 1, NAN, 0.5]])
    for query in (
        lambda f: f.log_prob(x),
        lambda f: f.condition(x).sample(),
        lambda f: f.condition(x).mode,
        lambda f: f.mean,
        lambda f: f.marginal(3).variance,
    ):
        with pytest.raises(ValueError, match="with_tolerance"):
            query(disguised())
    leaf = torch.tensor([1, 0, NAN, NAN])  # nothing observed lies below these cells
    assert_close(disguised().log_prob(leaf), exact().log_prob(leaf))


def test_monte_carlo_meets_its_tolerance():
    exact, disguised = twins(DIAMOND)
    x = with_gaps(exact().sample((30,)), 0.5)
    f, truth = disguised().with_tolerance(0.03), exact().condition(x)
    errors = f.log_prob(x) - exact().log_prob(x)
    assert 0 < errors.square().mean().sqrt() < 0.02
    assert ((f.condition(x).mean - truth.mean).abs() <= 0.06 * truth.stddev).all()
    assert_close(f.condition(x[:4]).mode, truth.mode[:4], atol=0.1, rtol=0)
    draws = f.condition(x[:4]).sample((4000,))
    assert_close(draws.std(0), truth.stddev[:4], atol=1e-9, rtol=0.08)
    assert_close(f.marginal(3).icdf(0.9), exact().marginal(3).icdf(torch.tensor(0.9)), atol=0.15, rtol=0)
    f.with_tolerance(0.005).log_prob(x).mean().backward(), exact().log_prob(x).mean().backward()
    assert_close(*([own.grad for own in model.parameters()] for model in (exact, disguised)), atol=0.02, rtol=0.02)


def test_a_tolerance_out_of_reach_is_an_error_or_a_report():
    f, x = twins(DIAMOND, 0.999999, WithoutQuantiles)[1](), torch.tensor([NAN, 1, 1, 2])
    with pytest.raises(ValueError, match="out of reach"):
        f.with_tolerance(0.01, max_draws=10_000).log_prob(x)
    errors = []
    assert f.with_tolerance(0.01, max_draws=10_000, report=errors.append).log_prob(x).isfinite()
    assert max(errors) > 0.01
    with pytest.raises(ValueError, match="positive number"):
        f.with_tolerance(0)
