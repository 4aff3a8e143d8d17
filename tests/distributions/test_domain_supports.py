"""Models with domains, as Pyro distributions and in divergences."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch.distributions import biject_to
from torch.testing import assert_close

import tree_density as td
from tests.helpers import BRIEF, shaken

BOUNDS = {0: td.Domain(1, 3), 1: td.Domain(2), 2: td.Domain(high=-1)}
COUNT, PAYMENT = td.Domain(0, step=1), td.Domain(0, atoms=[0])


def chain(domains, size=4):
    return shaken(td.TreeDensity([(i, i + 1) for i in range(size - 1)], factor="gaussian", domains=domains))


def test_bounds_have_an_unconstrained_form():
    f, free = chain(BOUNDS)(), 2 * torch.randn(50, 4).double()
    transform = biject_to(f.support)
    rows = transform(free)
    assert f.support.check(rows).all() and not f.support.check(free).all() and not f.support.is_discrete
    assert_close(transform.inv(rows), free)
    jacobian = torch.autograd.functional.jacobian(transform, free[0])
    assert_close(transform.log_abs_det_jacobian(free, rows)[0], jacobian.logdet())
    assert_close(dist.TransformedDistribution(f.base_dist, f.transform).log_prob(rows), f.log_prob(rows))


@pytest.mark.parametrize("guide_class", [AutoNormal, AutoDelta, td.AutoTree])
def test_a_bounded_model_is_a_prior_for_a_guide(guide_class):
    f = chain(BOUNDS).float().requires_grad_(False)()

    def model():
        pyro.sample("y", dist.Normal(pyro.sample("x", f)[1], 0.1), obs=torch.tensor(2.8))

    guide = guide_class(model)
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), pyro.infer.Trace_ELBO())
    for _ in range(80):
        svi.step()
    assert f.support.check(guide()["x"]) and guide.median()["x"][1].item() == pytest.approx(2.8, abs=0.2)


def test_nuts_keeps_within_the_bounds():
    f = chain({0: BOUNDS[0], 1: BOUNDS[1]}, 2).requires_grad_(False)()
    kernel = pyro.infer.NUTS(lambda: pyro.sample("x", f), max_tree_depth=3)
    mcmc = pyro.infer.MCMC(kernel, 80, 40, disable_progbar=True)
    mcmc.run()
    assert f.support.check(mcmc.get_samples()["x"]).all()
    assert_close(mcmc.get_samples()["x"].mean(0), f.mean, atol=0.25, rtol=0)


@pytest.mark.parametrize("domain", [COUNT, PAYMENT], ids=str)
def test_grids_and_atoms_cannot_be_reparameterised(domain):
    f = chain(domain)()
    assert f.support.is_discrete == (domain is COUNT)
    with pytest.raises(NotImplementedError, match="grids or atoms has no unconstrained form"):
        biject_to(f.support)
    with pytest.raises(NotImplementedError, match="cannot be reparameterised"):
        f.rsample()


def test_sites_have_the_joint_score_and_their_own_supports():
    f = chain({0: COUNT, 1: PAYMENT, 2: BOUNDS[0]})()
    with pyro.plate("draws", 200):
        trace = pyro.poutine.trace(f.sample_sites).get_trace()
    sites, rows = [trace.nodes[f"x{node}"] for node in range(4)], trace.nodes["_RETURN"]["value"]
    assert_close(sum(site["fn"].log_prob(site["value"]) for site in sites), f.log_prob(rows))
    assert [site["fn"].has_rsample for site in sites] == [False, False, True, True]
    assert [bool(site["fn"].support.check(torch.tensor(-0.5))) for site in sites] == [False, False, False, True]
    assert f.support.check(rows).all() and (rows[:, 1] == 0).any()


@torch.no_grad()
def test_divergences_between_counts_are_sums():
    f, g = chain(COUNT, 2)(), dist.Poisson(torch.tensor([0.5, 1.0]).double()).to_event(1)
    rows = torch.cartesian_prod(*[torch.arange(15).double()] * 2)
    own, other = f.log_prob(rows), g.log_prob(rows)
    for (value, error), exact in (
        (td.relative_entropy(g, f, return_error=True), other.exp() @ (other - own)),
        (f.entropy(return_error=True), -own.exp() @ own),
    ):
        assert abs(value - exact) < 4 * error


@pytest.mark.parametrize("domain", [COUNT, PAYMENT], ids=str)
def test_a_divergence_needs_one_measure(domain):
    with pytest.raises(ValueError, match=f"variable 0 is {domain} in g, but is continuous in f"):
        td.relative_entropy(chain(domain), chain(None))


def test_an_approximation_keeps_the_domains():
    g = chain({0: COUNT, 1: PAYMENT}, 2).float()
    f = td.approximate(g, g.structure, factor="gaussian", num_samples=2000, training=td.Training(max_steps=200))
    assert f.domains == g.domains and td.relative_entropy(g, f) < 0.03
    counts = dist.Poisson(torch.tensor([30.0, 2.0])).to_event(1)
    f = td.approximate(counts, domains=COUNT, factor="gaussian", num_samples=2000, training=BRIEF)
    assert not f.discrete and td.relative_entropy(counts, f) < 0.05
