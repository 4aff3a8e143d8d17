"""Tables against enumeration, and linear Gaussians against dense algebra."""

import math

import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import tree_density as td
from benchmarks.queries import pgmpy_marginals
from tests.helpers import all_rows, chain, shaken, structures, with_gaps
from tree_density.queries import elimination

NAN = math.nan


def enumerated(f, levels, x):
    """(rows, all rows): the joint probability of each whole row that agrees with each row of x."""
    rows = all_rows(levels)
    agrees = ((x[:, None] == rows) | x[:, None].isnan()).all(2)
    return agrees * f.log_prob(rows[:, None]).T.exp()


def gradients(value, model):
    return torch.autograd.grad(value.sum(), list(model.parameters()), allow_unused=True, materialize_grads=True)


@given(structures(largest=5), st.lists(st.sampled_from([2, 3, 9]), min_size=2, max_size=2), st.sampled_from([0, 1, 9]))
def test_discrete_queries_match_enumeration(structure, levels, contexts):
    levels = [*levels, 2, 3, 2][: len(structure)]
    model = shaken(td.TreeDensity(structure, discrete=dict(enumerate(levels)), context_size=min(contexts, 2)), 0.7)
    f = model(torch.randn(contexts, min(contexts, 2)) if contexts else None)
    x = with_gaps(f.expand((9,)).sample(), 0.5)
    joint, rows, conditional = enumerated(f, levels, x), all_rows(levels).double(), f.condition(x)
    posterior = joint / joint.sum(1, keepdim=True)
    assert_close(f.log_prob(x), joint.sum(1).log())
    assert_close(conditional.mean, posterior @ rows)
    assert_close(conditional.variance, posterior @ rows.square() - (posterior @ rows).square())
    assert_close(conditional.log_prob(rows[:, None]).exp().T, posterior)
    assert_close(conditional.log_prob(conditional.mode).exp(), posterior.amax(1))
    for node, count in enumerate(levels):
        assert_close(
            conditional.marginal(node).probs, posterior @ (rows[:, node, None] == torch.arange(count)).double()
        )
    assert_close(gradients(f.log_prob(x), model), gradients(joint.sum(1).log(), model))


@given(structures(smallest=3, largest=4))
def test_discrete_draws_follow_the_conditional(structure):
    levels = [3, 2, 4, 2][: len(structure)]
    f = shaken(td.TreeDensity(structure, discrete=dict(enumerate(levels))), 0.5)()
    x = with_gaps(f.sample((3,)), 0.7)
    draws = f.condition(x).sample((8000,))
    for own, joint in zip(draws.unbind(1), enumerated(f, levels, x).detach(), strict=True):
        counts = (own == all_rows(levels)[:, None]).all(2).sum(1)[joint > 0]
        assert counts.sum() == 8000
        assert not chisquare(counts.cpu(), (8000 * joint / joint.sum())[joint > 0].cpu()).pvalue < 1e-5


def dense(f):
    """The mean and covariance of a linear Gaussian, from its map of the noise."""
    size = f.event_shape[0]
    mean = f.transform(torch.zeros(size).double())
    response = f.transform(torch.eye(size).double()) - mean
    return mean, response.T @ response


@given(structures(largest=7), st.booleans())
def test_gaussian_queries_match_dense_algebra(structure, has_context):
    model = shaken(td.TreeDensity(structure, factor="gaussian", context_size=int(has_context)), 0.5)
    model.loc.normal_(), model.scale.uniform_(0.5, 2)
    context = torch.randn(5, 1).double() if has_context else None
    x = with_gaps(torch.randn(5, len(structure)).double(), 0.5)
    conditional, scores = model(context).condition(x), model(context).log_prob(x)
    draws, expected = conditional.rsample((20_000,)), []
    for row, missing in enumerate(x.isnan()):
        mean, covariance = dense(model(context[row] if has_context else None))
        known, offset = covariance[~missing][:, ~missing], x[row, ~missing] - mean[~missing]
        expected.append(MultivariateNormal(0 * offset, known).log_prob(offset) if len(offset) else 0 * mean.sum())
        gain = torch.linalg.solve(known, covariance[~missing]).T
        spread = covariance - gain @ covariance[~missing]
        assert_close(conditional.mean[row], mean + gain @ offset)
        assert_close(conditional.mode[row], mean + gain @ offset)
        assert_close(conditional.variance[row], spread.diagonal())
        assert (draws[:, row].T.cov() - spread).abs().max() < 0.06 * spread.max() + 1e-9
        assert_close(conditional.marginal(0).stddev[row] ** 2, spread[0, 0])
    assert_close(scores, torch.stack(expected))
    assert_close(gradients(scores, model), gradients(torch.stack(expected), model))


@pytest.mark.parametrize("edges", [chain(3), [(0, 1), (0, 2), (1, 2)]])
def test_gaussian_draws_are_differentiable_in_the_evidence(edges):
    f = shaken(td.TreeDensity(edges, factor="gaussian"), 0.5)()

    def draw(last):
        torch.manual_seed(0)
        return f.condition(torch.cat([torch.full((2,), NAN), last])).rsample((2,))

    assert torch.autograd.gradcheck(draw, torch.ones(1, dtype=torch.float64, requires_grad=True))


def test_evidence_crosses_a_chain_of_10_000_tables():
    model = td.TreeDensity(chain(10_000), discrete=range(10_000)).double()
    with torch.no_grad():
        model.groups[0].factor.logits[1:] = torch.tensor(
            [[1 - 1e-5, 1e-5], [1e-5, 1 - 1e-5]], dtype=torch.float64
        ).log()
        x = torch.full((2, 10_000), NAN)
        x[0, -1], x[1] = 1, torch.arange(10_000) % 2
        x[1, 0] = NAN
        assert model().condition(x).mean[0, 0].item() == pytest.approx((1 + (1 - 2e-5) ** 9999) / 2)
        assert model().log_prob(x).tolist() == pytest.approx([math.log(0.5), math.log(0.5) + 9998 * math.log(1e-5)])


def test_evidence_crosses_a_chain_of_10_000_gaussians():
    model = td.TreeDensity(chain(10_000), factor="gaussian").double()
    with torch.no_grad():
        model.groups[0].factor.loc.weight.fill_(1)
        x = torch.full((10_000,), NAN)
        x[-1] = 500
        assert_close(model().condition(x).mean, torch.arange(1, 10_001).double() / 20)


@pytest.mark.parametrize("edges", [chain(3), [(0, 1), (0, 2), (1, 2)]])
def test_impossible_evidence_is_an_error_and_scores_minus_infinity(edges):
    model = td.fit(torch.tensor([[0, 0, 0], [1, 1, 1]]), structure=edges, smoothing=0)
    x = torch.tensor([[0, NAN, 0], [0, NAN, 1], [NAN, NAN, NAN]])
    assert model().log_prob(x).tolist() == pytest.approx([math.log(0.5), -math.inf, 0])
    assert all(gradient.isfinite().all() for gradient in gradients(model().log_prob(x[:1]), model))
    assert model().condition(x[0]).sample((50,)).sum() == 0
    with pytest.raises(ValueError, match="row 1 has probability zero"):
        model().condition(x)


def test_one_column_of_many_levels_does_not_pad_the_others():
    levels = [600] + [2] * 40
    f = shaken(td.TreeDensity(chain(41), discrete=dict(enumerate(levels))), 1)()
    rows = f.sample().repeat(600, 1)
    rows[:, 0] = torch.arange(600)
    assert_close(f.log_prob(rows[0].index_fill(0, torch.tensor(0), NAN)), f.log_prob(rows).logsumexp(0))


def test_elimination_past_its_budget_names_with_tolerance(monkeypatch):
    monkeypatch.setattr(elimination, "BUDGET", 20)
    f = shaken(td.TreeDensity([(0, 2), (1, 2), (0, 1)], discrete={0: 70, 1: 70, 2: 3}), 1)()
    x = torch.tensor([[NAN, NAN, 1]])
    with pytest.raises(NotImplementedError, match=r"20 cells a row; call with_tolerance"):
        f.log_prob(x)
    assert_close(f.with_tolerance(0.01).log_prob(x), enumerated(f, [70, 70, 3], x).sum(1).log(), atol=0.02, rtol=0)


@pytest.mark.parametrize("options", [{"factor": "gaussian"}, {"discrete": range(3)}, {"discrete": [1]}])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_shapes_follow_the_evidence(options, shape):
    f = shaken(td.TreeDensity(chain(3), **options))()
    x = torch.tensor([NAN, NAN, 1]).expand(*shape, 3)
    conditional = f.condition(x)
    assert f.log_prob(x).shape == conditional.batch_shape == shape
    assert conditional.mean.shape == conditional.variance.shape == conditional.mode.shape == x.shape
    assert conditional.sample((0,)).shape == (0, *x.shape)
    assert conditional.marginal(1).batch_shape == conditional.marginal(0).batch_shape == shape
    with pyro.plate("copies", 4, dim=-3):
        z = pyro.sample("z", conditional)
    assert (z[..., 2] == 1).all()
    assert conditional.log_prob(z).isfinite().all()


def test_conditioning_twice_adds_evidence():
    f = shaken(td.TreeDensity(chain(3), factor="gaussian"), 0.5)()
    first = f.condition([1, NAN, NAN])
    assert_close(first.condition([NAN, NAN, 2]).mean, f.condition([1, NAN, 2]).mean)
    with pytest.raises(ValueError, match="contradicts"):
        first.condition([0, NAN, NAN])
    with pytest.raises(ValueError, match="out of range"):
        first.marginal(3)


def test_many_blocks_give_the_same_answers():
    f = shaken(td.TreeDensity(chain(40), discrete=range(40), context_size=1), 0.5)(torch.randn(2, 1, 1))
    x = with_gaps(torch.randint(2, (30_000, 40)).double(), 0.3)
    with torch.no_grad():
        assert_close(f.log_prob(x)[:, -5:], f.log_prob(x[-5:]))
        assert_close(f.condition(x).mean[:, -5:], f.condition(x[-5:]).mean)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_serves_other_missing_cells_or_is_refused():
    first, second = torch.tensor([[[NAN, 1, 0], [1, 1, NAN]], [[0, NAN, 1], [NAN, NAN, 1]]]).double()
    for options in {"factor": "gaussian"}, {"discrete": range(3)}:
        f = shaken(td.TreeDensity(chain(3), **options), 0.5).requires_grad_(False)()
        assert_close(torch.jit.trace(lambda x, f=f: f.log_prob(x), first)(second), f.log_prob(second))
    with pytest.raises(ValueError, match="cannot be traced"):
        torch.jit.trace(lambda x: td.TreeDensity(chain(3)).requires_grad_(False)().log_prob(x), first)


def test_pgmpy_agrees():
    model = shaken(
        td.TreeDensity([(0, 2), (1, 2), (2, 3), (1, 4), (3, 4)], discrete=dict(enumerate([2, 3, 2, 4, 3]))), 1
    )
    x = torch.tensor([NAN, NAN, 1, NAN, 2])
    ours = [model().condition(x).marginal(node).probs[0].item() for node in (0, 1, 3)]
    assert ours == pytest.approx(pgmpy_marginals(model)(x.cpu().numpy()))
