"""The two theorems, against brute force."""

import itertools
import math

import networkx as nx
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from torch.distributions import kl_divergence
from torch.testing import assert_close

import tree_density as td
from tests.helpers import all_rows, chain, shaken, structures, undirected

LEVELS = (2, 3, 2, 4, 2)


def random_table(levels):
    return dist.Dirichlet(torch.full((math.prod(levels),), 0.5).double()).sample().view(levels)


def random_gaussian(size):
    root = torch.randn(size, size + 2).double()
    return dist.MultivariateNormal(torch.randn(size).double(), root @ root.T)


def joint(f, levels):
    return f.log_prob(all_rows(levels)).exp().view(levels)


def margin(table, keep):
    others = [axis for axis in range(table.ndim) if axis not in keep]
    return table.sum(others) if others else table


def entropy(g, keep):
    if isinstance(g, torch.Tensor):
        return torch.special.entr(margin(g, keep)).sum().item()
    return 0.5 * (2 * math.pi * math.e * g.covariance_matrix[list(keep)][:, list(keep)]).logdet().item()


def weight(g, structure):
    return sum(
        entropy(g, [i]) + entropy(g, parents) - entropy(g, [i, *parents]) for i, parents in enumerate(structure.parents)
    )


def dense(f):
    """A linear Gaussian model as torch's Gaussian, from the derivatives of its log-density."""
    origin = torch.zeros(f.event_shape).double()
    precision = -torch.autograd.functional.hessian(f.log_prob, origin)
    return dist.MultivariateNormal(
        precision.inverse() @ torch.autograd.functional.jacobian(f.log_prob, origin), precision_matrix=precision
    )


@given(structures(largest=5))
def test_divergence_is_the_total_correlation_less_the_weight(structure):
    size = len(structure)
    for g in random_table(LEVELS[:size]), random_gaussian(size):
        model = td.approximate(g, structure)
        expected = sum(entropy(g, [i]) for i in range(size)) - entropy(g, range(size)) - weight(g, structure)
        value, error = td.relative_entropy(g, model(), return_error=True)
        assert (value.item(), error.item()) == pytest.approx((expected, 0), abs=1e-9)
        assert td.relative_entropy(g, shaken(model, 0.02)()) > value


@pytest.mark.parametrize("g", [random_table(LEVELS), random_gaussian(5)], ids=["table", "gaussian"])
def test_best_structures(g, device):
    g = (
        g.to(device)
        if isinstance(g, torch.Tensor)
        else dist.MultivariateNormal(g.loc.to(device), g.covariance_matrix.to(device))
    )
    trees = [
        td.Structure.from_networkx(nx.from_prufer_sequence(code)) for code in itertools.product(range(5), repeat=3)
    ]
    model = td.approximate(g)
    assert weight(g, model.structure) == pytest.approx(max(weight(g, tree) for tree in trees))
    assert td.report(model).weight == pytest.approx(weight(g, model.structure))
    assert weight(g, td.approximate(g, max_parents=2).structure) > weight(g, model.structure)
    assert td.relative_entropy(g, td.approximate(g, max_parents=4)).item() == pytest.approx(0, abs=1e-9)


def test_projection_keeps_edge_marginals_from_every_root():
    g, graph = random_table(LEVELS), nx.Graph([(0, 1), (1, 2), (1, 3), (3, 4)])
    tables = [joint(td.approximate(g, nx.bfs_tree(graph, root))(), LEVELS) for root in range(5)]
    for table, edge in itertools.product(tables, graph.edges):
        assert_close(table, tables[0])
        assert_close(margin(table, edge), margin(g, edge))


@given(structures(5, 5, max_parents=1), structures(5, 5, max_parents=2))
def test_our_own_models_are_exact_sources_and_targets(tree, network):
    g, f = (shaken(td.TreeDensity(graph, discrete=dict(enumerate(LEVELS))), 1)() for graph in (tree, network))
    for a, b in (g, f), (f, g):
        p, q = joint(a, LEVELS), joint(b, LEVELS)
        assert_close(kl_divergence(a, b), (p * (p / q).log()).sum())
        assert_close(td.cross_entropy(a, q), -(p * q.log()).sum())
        assert_close(a.entropy(), torch.special.entr(p).sum())
        assert_close(a.mean, p.flatten() @ all_rows(LEVELS).double())
        assert_close(joint(td.approximate(a, b.structure)(), LEVELS), joint(td.approximate(p, b.structure)(), LEVELS))
    g, f = (shaken(td.TreeDensity(graph, factor="gaussian"), 0.5)() for graph in (tree, network))
    for a, b in (g, f), (f, g):
        expected = kl_divergence(dense(a), dense(b))
        for pair in (a, b), (dense(a), b), (a, dense(b)):
            assert_close(kl_divergence(*pair), expected)
        assert_close(a.entropy(), dense(a).entropy())
        assert_close(a.mean, dense(a).mean)


def test_large_table_trees_stay_exact():
    model = td.TreeDensity(chain(60), discrete=range(60)).double()
    with torch.no_grad():
        next(model.parameters()).copy_(torch.tensor([[0.9, 0.1], [0.1, 0.9]]).double().log())
        next(model.parameters())[0] = 0
    skipping = td.approximate(model, [(node, node + 2) for node in range(58)])

    def h(p):
        return -p * math.log(p) - (1 - p) * math.log(1 - p)

    assert td.relative_entropy(model, skipping).item() == pytest.approx(h(0.5) + 58 * h(0.18) - 59 * h(0.1))
    apart = td.approximate(model, constraints=td.Constraints(forbidden=[(0, 1), (1, 0)]))
    assert undirected(apart.structure) == {(0, 2), *chain(60)[1:]}


@pytest.mark.parametrize("rank", [0, 2])
def test_low_rank_and_independent_gaussians(rank):
    loc, factor, diagonal = (torch.randn(6).double(), torch.randn(6, rank).double(), torch.rand(6).double() + 0.1)
    g = dist.LowRankMultivariateNormal(loc, factor, diagonal) if rank else dist.Normal(loc, diagonal.sqrt()).to_event(1)
    full = dist.MultivariateNormal(loc, factor @ factor.T + diagonal.diag())
    f = td.approximate(g)()
    assert_close(kl_divergence(g, f), kl_divergence(full, dense(td.approximate(full)())))
    assert_close(kl_divergence(f, g), kl_divergence(dense(f), full))


def test_kl_has_the_batch_shape():
    context, prior = torch.randn(4, 2).double(), dist.Normal(torch.zeros(3).double(), 2).to_event(1)
    model = shaken(td.TreeDensity(chain(3), factor="gaussian", context_size=2), 0.3)
    full = dist.MultivariateNormal(torch.zeros(3).double(), 4 * torch.eye(3).double())
    assert_close(
        kl_divergence(model(context), prior), torch.stack([kl_divergence(dense(model(row)), full) for row in context])
    )
    flow = td.TreeDensity(chain(3), context_size=2).double()(context)
    assert kl_divergence(flow, prior).shape == kl_divergence(prior, flow).shape == flow.entropy().shape == (4,)


def test_projection_and_divergence_are_differentiable_in_g():
    def gaussian(loc, root):
        g = dist.MultivariateNormal(loc, root @ root.T)
        f = td.project(g, [(0, 1), (2, 1)])
        return f.log_prob(torch.ones(3).double()), td.relative_entropy(g, f)

    def table(logits):
        g = logits.softmax(0).view(2, 3, 2)
        f = td.project(g, chain(3))
        return (f.log_prob(torch.ones(3)), td.relative_entropy(g, f), td.relative_entropy(f, td.project(f, [(0, 2)])))

    assert torch.autograd.gradcheck(gaussian, [torch.randn(size).double().requires_grad_() for size in (3, (3, 5))])
    assert torch.autograd.gradcheck(table, [torch.randn(12).double().requires_grad_()])


def test_monte_carlo_has_an_honest_error_and_gradient():
    f = td.TreeDensity(chain(2), factor="gaussian")()
    value, error = td.cross_entropy(
        dist.Laplace(torch.zeros(2), 1).to_event(1), f, num_samples=20_000, return_error=True
    )
    assert error.item() == pytest.approx(math.sqrt(10 / 20_000), rel=0.15)
    assert value.item() == pytest.approx(math.log(2 * math.pi) + 2, abs=4 * error.item())
    probability = torch.tensor([0.3, 0.3], requires_grad=True)
    coins = td.approximate(torch.tensor([[0.64, 0.16], [0.16, 0.04]]))
    td.cross_entropy(dist.Bernoulli(probability).to_event(1), coins).backward()
    assert_close(probability.grad, torch.full((2,), math.log(4)), atol=0.1, rtol=0)


def test_other_distributions_are_fitted_to_fresh_draws():
    truth = td.approximate(
        dist.MultivariateNormal(torch.zeros(3), 0.7 ** (torch.arange(3.0) - torch.arange(3.0)[:, None]).abs())
    )
    g = dist.TransformedDistribution(truth(), dist.transforms.ExpTransform())
    state = torch.get_rng_state()
    model = td.approximate(g, num_samples=10_000, training=td.Training(max_steps=50))
    assert torch.equal(state, torch.get_rng_state())
    assert undirected(model.structure) == set(chain(3))
    assert 0 < td.relative_entropy(g, model, num_samples=50_000) < 0.02
    coins = dist.Bernoulli(torch.tensor([0.2, 0.7])).to_event(1)
    assert_close(td.approximate(coins)().mean, coins.mean, atol=0.01, rtol=0)


def test_mass_where_f_has_none_is_infinite_and_not_nan():
    diagonal, uniform = torch.eye(2) / 2, torch.full((2, 2), 0.25)
    f = td.approximate(diagonal)()
    assert td.relative_entropy(diagonal, f).item() == pytest.approx(0, abs=1e-7)
    assert td.relative_entropy(uniform, f) == td.relative_entropy(td.approximate(uniform), f) == math.inf
    assert td.relative_entropy(td.TreeDensity(chain(2)), dist.Uniform(-torch.ones(2), 1).to_event(1)) == math.inf
    assert td.approximate(torch.tensor([[0.5, 0.5], [0, 0]]))().log_prob(all_rows([2, 2])).exp().tolist() == [
        0.5,
        0.5,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: td.approximate(torch.tensor([[0.6, -0.1], [0.25, 0.25]])), r"not negative, but g\[0, 1\]"),
        (lambda: td.approximate(torch.ones(2, 2)), "must sum to 1, but sums to 4"),
        (lambda: td.approximate(torch.eye(2) / 2, chain(3)), "out of range"),
        (lambda: td.approximate(dist.Normal(torch.zeros(3), 1)), "to_event"),
        (lambda: td.approximate(dist.Normal(torch.zeros(2, 3), 1).to_event(1)), "batch shape"),
        (lambda: td.project(td.TreeDensity(chain(2)), []), "no exact projection"),
        (lambda: td.cross_entropy(torch.eye(2) / 2, td.TreeDensity(chain(3))), "g has 2 variables, but f has 3"),
        (
            lambda: td.cross_entropy(torch.eye(2) / 2, td.TreeDensity(chain(2))),
            "has 2 levels in g, but is continuous in f",
        ),
        (lambda: td.cross_entropy(torch.eye(2) / 2, torch.eye(3) / 3), "has 2 levels in g, but has 3 levels in f"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
