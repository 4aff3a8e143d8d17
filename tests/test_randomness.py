"""A seeded call owns its generator, and the global stream belongs to the user."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import tree_density as td
from tests.helpers import BRIEF, chain, gaussian_chain, shaken, with_gaps
from tree_density.randomness import foreign_draws, seeded
from tree_density.tensors import as_tensor


class Noisy(td.Factor):
    """It names no generator."""

    def __init__(self, shape):
        super().__init__(shape)
        self.loc = nn.Parameter(torch.randn(shape.nodes, 1))

    def start(self, batch):
        self.loc += torch.rand_like(self.loc)

    def forward(self, given):
        return torch.distributions.StudentT(5.0, self.loc + given.inputs.sum(1), 1.0)


@pytest.fixture
def untouched(monkeypatch):
    """Runs a function, and fails if it moves the global stream, or sets it to hide that."""

    def run(function):
        state = torch.get_rng_state()
        with monkeypatch.context() as patch:
            for module in torch, torch.random:
                patch.delattr(module, "set_rng_state")
            result = function()
        assert torch.get_rng_state().equal(state)
        return result

    return run


def in_threads(function, arguments):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, arguments))


def test_seeded_calls_on_a_shared_table_repeat_under_threads(untouched):
    table = td.fit_table(pd.DataFrame(gaussian_chain(300, 3).cpu().numpy(), columns=list("abc")), training=BRIEF)

    def sample(seed):
        return table.sample(50, given={"c": 1.0}, seed=seed)

    expected = [sample(0), sample(1)]
    found = untouched(lambda: in_threads(sample, [0, 1] * 6))
    assert all(rows.equals(expected[number % 2]) for number, rows in enumerate(found))
    assert len({rows.a[0] for rows in in_threads(sample, [None] * 8)}) == 8


@pytest.mark.parametrize("factor", ["flow", Noisy])
def test_fits_repeat_under_threads(factor, untouched):
    x = with_gaps(gaussian_chain(200, 3), 0.05 * (factor == "flow"))

    def fit(seed):
        model = td.fit(x, factor=factor, seed=seed, training=td.Training(max_steps=10))
        with seeded(seed):
            return model().sample((5,))

    first, second, other = untouched(lambda: in_threads(fit, [3, 3, 4]))
    assert first.equal(second) and not first.equal(other)


@pytest.mark.parametrize("components", [1, 2])
@pytest.mark.parametrize("edges", [chain(4), [(0, 1), (0, 2), (1, 2), (2, 3)]])
def test_threads_share_one_distribution(edges, components, untouched):
    model = shaken(td.TreeDensity(edges, discrete=[0], components=components))
    x, f = with_gaps(model().sample((6,)), 0.3), model().with_tolerance(0.3)

    def ask(number):
        with seeded(number % 2), torch.set_grad_enabled(number % 4 < 2):
            given = f.condition(x)
            return torch.cat([f.log_prob(x)[:, None], given.mean, given.sample(), f.sample((6,))], 1).detach()

    found = untouched(lambda: in_threads(ask, range(4)))
    torch.testing.assert_close(found, [ask(0), ask(1)] * 2)


def test_a_backward_pass_that_recomputes_draws_sees_the_same_noise():
    model = shaken(td.TreeDensity([(0, 1), (0, 2), (1, 2)], factor="gaussian"))
    given = model().condition(torch.full((20_000, 3), torch.nan))
    squares = (given.rsample() - given.mean).square().sum()
    (slopes,) = torch.autograd.grad(squares, [group.factor.log_scale.bias for group in model.groups])
    assert slopes.sum().item() == pytest.approx(2 * squares.item())  # they scale with all the variances together


@pytest.mark.parametrize("method", ["sample", "rsample"])
def test_a_distribution_draws_from_the_global_stream(method):
    draw = getattr(td.TreeDensity(chain(3))(), method)
    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert draw().equal(first) and not first.equal(second)


def test_foreign_code_draws_from_the_current_generator(untouched):
    ones = torch.ones(9)

    def draw():
        with seeded(0), foreign_draws():
            families = dist.Gamma(ones, 1), dist.Dirichlet(ones), dist.Poisson(ones), dist.Binomial(5, ones / 2)
            draws = [family.sample() for family in (*families, dist.Categorical(ones.diag() + 1), dist.Normal(ones, 1))]
            draws += [torch.randperm(9), torch.randint(5, (9,)), torch.randn_like(ones), torch.bernoulli(ones / 2)]
            return torch.stack([*draws, nn.Linear(9, 9)(ones)])

    assert untouched(draw).equal(draw())


def test_a_guide_sets_up_without_the_global_stream(untouched):
    data = torch.randn(20)

    def model():
        loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 20, subsample_size=5) as rows:
            pyro.sample("x", dist.Normal(loc, 1.0), obs=data[rows])

    def set_up():
        with seeded(0), foreign_draws():
            return td.AutoTree(model)()["loc"]

    assert untouched(set_up).isfinite()


def test_a_read_only_array_is_viewed_without_touching_the_warning_filters(monkeypatch):
    array = np.broadcast_to(np.arange(3.0), (2, 3))
    with monkeypatch.context() as patch:
        patch.delattr(warnings, "catch_warnings")
        tensor = as_tensor(array, "x")
    assert tensor.data_ptr() == array.ctypes.data and tensor.tolist() == array.tolist()
