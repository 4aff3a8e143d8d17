"""The closed-form M steps, against closed forms and the optima that autograd finds."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import one_hot
from torch.testing import assert_close

import tree_density as td
from tree_density.factors.base import Batch, Given, Shape
from tree_density.factors.gaussian import LinearGaussian
from tree_density.factors.table import Table


class Passes:
    """An expectation over the two halves of a batch, which counts its calls."""

    def __init__(self, batch, covariance=None):
        self.batch, self.covariance, self.count = batch, covariance, 0

    def __call__(self, statistic):
        self.count += 1
        value, given, weights = self.batch
        halves = [
            (None, None) if t is None else t.tensor_split(2, -1) for t in (value, *given, weights, self.covariance)
        ]
        sums = [statistic(Batch(y, Given(x, codes), w), c) for y, x, codes, w, c in zip(*halves, strict=True)]
        return tuple(map(torch.add, *sums))


def problem(value, parents=(), context=(), codes=(), weights=None, family=LinearGaussian, levels=0):
    """A blank factor of one node, and its batch."""
    parent_levels = torch.tensor([[int(code.max()) + 1 for code in codes]], dtype=torch.long)
    shape = Shape(1, len(parents) + len(context), len(context), parent_levels, torch.tensor([levels]))
    inputs, codes = (torch.stack([value, *columns]).to(value)[None, 1:] for columns in ([*parents, *context], codes))
    return family(shape).to(value.dtype), Batch(value[None], Given(inputs, codes), weights)


@torch.no_grad()
def fitted(factor, batch, smoothing=None, covariance=None):
    factor.maximise(passes := Passes(batch, covariance), smoothing)
    return passes.count


def likelihood(factor, batch):
    weights = torch.ones_like(batch.value) if batch.weights is None else batch.weights
    return (factor.log_prob(*batch[:2]) * weights).sum() / weights.sum()


def scales(factor, batch):
    return factor(batch.given).scale[0].detach()


def heteroscedastic(rows, parents, context, codes):
    x, c = torch.randn(parents, rows).double(), torch.randn(context, rows).double()
    shared = torch.randint(3, (rows,))
    codes = [torch.where(torch.rand(rows) < 0.5, shared, torch.randint(3, (rows,))) for _ in range(codes)]
    effect = sum(codes, torch.zeros(rows).double())
    noise = torch.randn(rows).double() * (0.7 * c.sum(0) - 0.8 * effect).exp()
    return problem(x.sum(0) + c.sum(0) + effect + noise, x, c, codes, 2 * torch.rand(rows).double())


@pytest.mark.parametrize("sizes", [(2, 0, 0), (1, 0, 1), (1, 0, 3), (0, 2, 0), (1, 2, 2)])
def test_gaussian_steps_climb_to_the_optimum_of_autograd(sizes):
    factor, batch = heteroscedastic(600, *sizes)
    scores = [likelihood(factor, batch).item()]
    for _ in range(8):
        fitted(factor, batch, 0)
        scores.append(likelihood(factor, batch).item())
    assert all(later > earlier - 1e-10 for earlier, later in itertools.pairwise(scores))
    optimiser = torch.optim.LBFGS(factor.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        (value := -likelihood(factor, batch)).backward()
        return value

    optimiser.step(loss)
    assert scores[-1] == pytest.approx(likelihood(factor, batch).item(), abs=5e-5)


@pytest.mark.parametrize(("codes", "passes"), [(0, 1), (1, 2)])
def test_the_common_gaussians_take_few_passes(codes, passes):
    assert fitted(*heteroscedastic(300, 2, 0, codes)) == passes


@pytest.mark.parametrize("sizes", [(0, 0, 1), (1, 0, 0), (1, 0, 1), (2, 1, 2)])
def test_a_covariance_counts_as_the_rows_that_have_it(sizes):
    factor, batch = heteroscedastic(200, *sizes)
    slots, (value, (inputs, codes), weights) = sizes[0], batch
    spread = 0.3 * torch.randn(1, slots + 1, 200).double()
    shift = torch.cat([spread[:, :-1], torch.zeros_like(inputs[:, slots:])], 1)
    given = Given(torch.cat([inputs + shift, inputs - shift], 2), codes.repeat(1, 1, 2))
    both = Batch(torch.cat([value + spread[:, -1], value - spread[:, -1]], 1), given, weights.repeat(1, 2) / 2)
    twin = factor.view({name: tensor.clone() for name, tensor in factor.tensors().items()})
    for _ in range(2):
        fitted(factor, batch, 0, spread[:, :, None] * spread[:, None])
        fitted(twin, both, 0)
    assert_close(factor.log_prob(*batch[:2]), twin.log_prob(*batch[:2]), atol=1e-6, rtol=1e-6)


def by_level(value, label, kind):
    return problem(value, codes=[label]) if kind == "parent" else problem(value, context=one_hot(label).T)


@pytest.mark.parametrize("kind", ["parent", "context"])
def test_unsmoothed_levels_get_their_own_moments(kind):
    label = torch.arange(300) % 3
    value = (label + torch.randn(300) * torch.tensor([1e-3, 1, 30])[label]).double()
    factor, batch = by_level(value, label, kind)
    fitted(factor, batch, 0)
    assert_close(scales(factor, batch)[:3], value.view(100, 3).std(0, correction=0), atol=0, rtol=1e-5)


@pytest.mark.parametrize("kind", ["parent", "context"])
def test_a_narrow_level_stays_narrow_and_a_lone_or_tied_one_does_not_collapse(kind):
    label = torch.cat([torch.arange(6000) % 3, torch.tensor([3])])
    factor, batch = by_level(torch.randn(6001) * torch.tensor([0.01, 3, 0, 1])[label], label, kind)
    for _ in range(3):
        fitted(factor, batch)
        found = scales(factor, batch)
        assert_close(found[:2], torch.tensor([0.01, 3]), atol=0, rtol=0.06)
        assert found[2] > 0.03 and found[-1] > 1


def test_two_parents_each_get_their_whole_effect_in_one_step():
    first, second = torch.randint(2, (2, 8000))
    truth = 0.2**first * 4.0**second
    factor, batch = problem(truth * torch.randn(8000), codes=[first, second])
    fitted(factor, batch)
    assert_close(scales(factor, batch), truth, atol=0, rtol=0.05)


@pytest.mark.parametrize(("rows", "width"), [(30, 40), (60, 20), (300, 20), (100, 2)])
def test_a_context_that_chance_explains_leaves_the_scale_constant(rows, width):
    for _ in range(5):
        context = torch.randn(width, rows)
        factor, batch = problem(context[0] + torch.randn(rows), context=context)
        fitted(factor, batch)
        assert not factor.log_scale.weight.any()


def test_the_scale_follows_a_continuous_context_and_stays_finite_far_outside_it():
    context = torch.randn(4000, 1)
    model = td.fit(torch.randn(4000, 1) * context.exp(), factor="gaussian", context=context)
    near = torch.tensor([[-1.5], [0], [1.5]])
    assert_close(model(near).sample((20_000,)).std(0), near.exp(), atol=0, rtol=0.05)
    far = model(torch.tensor([[-1e4], [-200], [200], [1e4]]))
    (scores := far.log_prob(torch.ones(1))).sum().backward()
    assert scores.isfinite().all() and far.sample().isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_subclasses_have_no_closed_form():
    for family in LinearGaussian, Table:
        assert problem(torch.zeros(2), family=family, levels=2)[0].has_closed_form
        assert not problem(torch.zeros(2), family=type("Changed", (family,), {}), levels=2)[0].has_closed_form


def test_a_table_is_its_weighted_counts_plus_the_smoothing():
    value, parent, weights = torch.tensor([[0.0, 1, 1, 0], [0, 0, 2, 0], [1, 0.5, 2, 3]]).double()
    table, batch = problem(value, codes=[parent], weights=weights, family=Table, levels=2)
    fitted(table, batch, 0.5)
    assert_close(table.log_tables[0].exp(), torch.tensor([[4.5 / 5.5, 1 / 5.5], [0.5, 0.5], [1 / 6, 5 / 6]]).double())


@pytest.mark.parametrize("copied", [0.0, 0.5, 0.97])
def test_automatic_smoothing_is_the_best_when_each_row_is_left_out(copied):
    parent = torch.arange(120) % 4
    value = torch.where(torch.rand(120) < copied, parent, torch.randint(4, (120,)))
    table, batch = problem(value.double(), codes=[parent], family=Table, levels=4)

    def left_out(smoothing):
        peers = (parent == parent[:, None]) & ~torch.eye(120, dtype=torch.bool)
        return (((peers & (value == value[:, None])).sum(1) + smoothing) / (29 + 4 * smoothing)).log().sum()

    fitted(table, batch, max([0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5], key=left_out))
    best = table.log_tables
    fitted(table, batch)
    assert_close(table.log_tables, best)


@pytest.mark.parametrize("leak", [0, 1e-6])
def test_a_one_to_one_link_of_many_levels_keeps_its_pairs(leak):
    table, _ = problem(torch.zeros(400), codes=[torch.arange(400)], family=Table, levels=400)
    with torch.no_grad():
        table.set_counts(10 * torch.eye(400).double()[None] + leak, None)
    assert math.log(0.995) < table.log_tables[0].diagonal().min() < -1e-3


@pytest.mark.parametrize("levels", [3, 40])
def test_expected_counts_are_the_gradient_of_a_mixture_of_tables(levels):
    table = Table(Shape(2, 0, 0, torch.tensor([[levels, 4], [1, 4]]), torch.tensor([2, levels]), 4)).double()
    table.logits.data.normal_()
    child, root = torch.randint(2, (50,)), torch.randint(levels, (50,))
    codes = torch.zeros(2, 2, 50).double()
    codes[0, 0] = root
    free, component = table.unnormalised(), torch.arange(4)[:, None]
    scores = free.log_prob_by_component(torch.stack([child, root]).double(), Given(codes[:, :0], codes), 4)
    cells = (0, 4 * root + component, child), (1, component, root)
    assert_close(scores, sum(table.log_tables[cell] for cell in cells))
    counts = torch.zeros_like(table.logits)
    for node, *cell in cells:
        counts[node].index_put_(cell, scores.detach().softmax(0), accumulate=True)
    assert_close(torch.autograd.grad(scores.logsumexp(0).sum(), free.logits)[0], counts)
