"""The guide against posteriors that are known exactly."""

import math

import networkx as nx
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from torch.testing import assert_close

import tree_density as td
from tests.guide.helpers import from_energy, gaussian
from tests.helpers import chain, undirected


def divergence(guide, energy, log_normaliser, draws=2000):
    posterior = guide.get_posterior()
    z = posterior.rsample((draws,))
    return (posterior.log_prob(z) + energy(z)).mean().item() + log_normaliser


def train(model, guide, steps, rate=0.03):
    elbo = Trace_ELBO(num_particles=16, vectorize_particles=True, max_plate_nesting=0)
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": rate, "lrd": 0.1 ** (1 / steps)}), elbo)
    for _ in range(steps):
        svi.step()


@pytest.mark.parametrize("size", [1, 3, 40])
def test_small_gaussian_posterior_is_exact_after_set_up(size):
    root = (torch.randn(size, size) / size**0.5 + 2 * torch.eye(size)) * torch.logspace(-2, 2, size)[:, None]
    energy, log_normaliser = gaussian(root @ root.T, 30 * torch.randn(size))
    guide = td.AutoTree(from_energy(size, energy))
    guide()
    assert len(guide.structure.edges) == size * (size - 1) // 2
    assert divergence(guide, energy, log_normaliser) == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("size", [150, 6000])
def test_chain_and_hubs_are_found_and_exact(size):
    order, loading = torch.randperm(size - 2) + 2, torch.randn(size - 3)

    def energy(z):
        x = z[..., order]
        links = x[..., 1:] - 0.9 * x[..., :-1] - z[..., :1] - loading * z[..., 1:2]
        return 0.5 * (links.square().sum(-1) + x[..., 0] ** 2 + z[..., :2].square().sum(-1))

    guide = td.AutoTree(from_energy(size, energy))
    guide()
    assert guide.hubs == ["z[0]", "z[1]"]
    links = {edge for edge in undirected(guide.structure) if edge[0] > 1}
    assert links == {tuple(sorted(pair)) for pair in order.unfold(0, 2, 1).tolist()}
    assert divergence(guide, energy, size / 2 * math.log(2 * math.pi), 20) == pytest.approx(0, abs=0.1)


def test_more_parents_bring_a_lattice_closer():
    laplacian = torch.tensor(nx.laplacian_matrix(nx.grid_2d_graph(10, 10)).toarray())
    energy, log_normaliser = gaussian(precision := laplacian + 0.1 * torch.eye(100), torch.randn(100))
    gaps = {}
    for limit in 0, 1, 8, "auto":
        guide = td.AutoTree(from_energy(100, energy), max_parents=limit)
        guide()
        assert limit == "auto" or max(map(len, guide.structure.parents)) == limit
        gaps[limit] = divergence(guide, energy, log_normaliser)
    assert gaps[0] == pytest.approx((precision.diag().log().sum() - precision.logdet()).item() / 2, abs=0.5)
    assert gaps[1] < 0.8 * gaps[0] and gaps[8] < 0.3 and abs(gaps["auto"]) < 0.1


@pytest.mark.parametrize("limit", [-1, 1.5, True, "all", None])
def test_a_bad_limit_on_parents_is_refused(limit):
    with pytest.raises((TypeError, ValueError), match="max_parents must be"):
        td.AutoTree(from_energy(1, torch.square), max_parents=limit)


def test_a_large_given_structure_has_several_parents():
    size = 4200
    node = torch.arange(size)
    first, second = (node - 1).clamp(min=0) // 2, ((node - 1) // 2 - 1).clamp(min=0) // 2  # parent and grandparent

    def energy(z):
        return 0.5 * (z - 0.6 * z[..., first] * (node > 0) + 0.3 * z[..., second] * (node > 2)).square().sum(-1)

    edges = torch.cat([torch.stack([first, node], 1)[1:], torch.stack([second, node], 1)[3:]]).tolist()
    guide = td.AutoTree(from_energy(size, energy), structure=edges)
    guide()
    assert set(guide.structure.edges) == set(map(tuple, edges))
    assert divergence(guide, energy, size / 2 * math.log(2 * math.pi), 100) == pytest.approx(0, abs=0.2)


def test_dense_posterior_beats_mean_field():
    root = torch.randn(150, 300) / 300**0.5
    energy, log_normaliser = gaussian(precision := root @ root.T, torch.randn(150))
    guide = td.AutoTree(from_energy(150, energy))
    guide()
    assert divergence(guide, energy, log_normaliser) < 0.25 * (precision.diag().log().sum() - precision.logdet())


@pytest.mark.parametrize("size", [6, 100])
def test_scales_follow_the_hub_down_a_funnel(size):
    def energy(z):
        return 0.5 * (z[..., 0] ** 2 + (z[..., 1:] * (-z[..., :1]).exp()).square().sum(-1)) + (size - 1) * z[..., 0]

    guide = td.AutoTree(model := from_energy(size, energy))
    train(model, guide, 400, rate=0.1)
    assert guide.hubs[0] == "z[0]"
    # The best Gaussian is 0.5 log(2 size - 1) nats away.
    assert divergence(guide, energy, size / 2 * math.log(2 * math.pi)) < 0.15 * math.log(2 * size - 1)


def test_flow_fits_a_curved_posterior():
    def energy(z):
        return 0.5 * (z[..., 0] ** 2 + (z[..., 1] - z[..., 0] ** 2) ** 2)

    results = []
    for factor in "gaussian", "flow":
        guide = td.AutoTree(model := from_energy(2, energy), factor=factor)
        train(model, guide, 250, rate=0.05)
        results.append(divergence(guide, energy, math.log(2 * math.pi)))
    assert results[1] < 0.05 < 0.15 < results[0]


class OnceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return 8 * (z - 2).square().sum(-1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient[..., None] * 16 * (ctx.saved_tensors[0] - 2)


@pytest.mark.parametrize("size", [2, 70])
@pytest.mark.parametrize(
    ("energy", "scale"),
    [
        (lambda z: OnceDifferentiable.apply(z) + 1e-3 * z.square().sum(-1), 0.25),
        (lambda z: 8 * torch.cdist(z[..., None, :], torch.full((1, z.shape[-1]), 2.0)).square().sum((-1, -2)), 0.25),
        (lambda z: 4 * (z - 2).abs().sum(-1), 0.3),
        (lambda z: 3 * (z - 2).square().log1p().sum(-1), 0.5),
    ],
    ids=["opaque", "no second derivative", "kink", "indefinite"],
)
def test_awkward_curvature_still_gives_a_good_start(size, energy, scale):
    guide = td.AutoTree(from_energy(size, energy))
    guide()
    loc, spread = guide._loc_scale()
    assert (loc - 2).abs().median() < scale
    assert scale / 2 < spread.median() < 2 * scale


def test_structure_can_be_given_or_learned_from_draws():
    def energy(z):
        return 0.5 * (z.diff().square().sum(-1) + z[..., 0] ** 2)

    named = [(f"z[{a}]", f"z[{b}]") for a, b in chain(5)]
    for structure in (
        chain(5),
        named,
        nx.DiGraph(named[::-1]),
        nx.path_graph(5),
        {"z": torch.randn(2000, 5).cumsum(1)},
    ):
        guide = td.AutoTree(from_energy(5, energy), structure=structure)
        guide()
        assert undirected(guide.structure) == set(chain(5))
        assert_close(guide._loc_scale()[1], torch.arange(1.0, 6).sqrt(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("unit", [1e-5, 1e6])
@pytest.mark.parametrize("groups", [1, 100])
def test_set_up_reaches_a_posterior_of_any_scale(unit, groups):
    data = unit * (5 + torch.randn(groups) + torch.randn(50, groups)).double()

    def model():
        means = pyro.sample("means", dist.Normal(data.new_zeros(groups), 100 * unit).to_event(1))
        sigma = pyro.sample("sigma", dist.LogNormal(data.new_zeros(()), 30.0))
        pyro.sample("y", dist.Normal(means, sigma).expand(data.shape).to_event(2), obs=data)

    guide = td.AutoTree(model)
    guide()
    assert_close(guide.median()["means"] / unit, data.mean(0) / unit, atol=0.1, rtol=0)
    assert_close(guide.median()["sigma"] / unit, data.std(0).mean() / unit, atol=0.1, rtol=0)


@pytest.mark.parametrize("rows", [10, 60])
def test_set_up_leaves_the_saddle_of_a_factor_model(rows):
    signal = torch.randn(rows, 2) @ torch.randn(2, 6)
    data = signal + 0.1 * torch.randn(rows, 6)

    def model():
        loadings = pyro.sample("loadings", dist.Normal(torch.zeros(2, 6), 1.0).to_event(2))
        factors = pyro.sample("factors", dist.Normal(torch.zeros(rows, 2), 1.0).to_event(2))
        pyro.sample("y", dist.Normal(factors @ loadings, 0.1).to_event(2), obs=data)

    draw = td.AutoTree(model)()
    assert (draw["factors"] @ draw["loadings"] - signal).std() < 0.2
