import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions.testing.gof import auto_goodness_of_fit
from pyro.infer import MCMC, NUTS, SVI, JitTrace_ELBO, Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal, init_to_mean
from pyro.infer.reparam import TransformReparam
from torch.distributions import biject_to, transform_to
from torch.testing import assert_close

import tree_density as td
from tests.helpers import all_rows, chain, gaussian_chain, mean_score, shaken


@pytest.mark.parametrize("factor", ["gaussian", "neural", "flow"])
def test_goodness_of_fit(factor):
    f = shaken(td.TreeDensity(chain(2), factor=factor))()
    x = f.sample((3000,))
    densities = f.log_prob(x).exp().detach().cpu()
    with torch.device("cpu"):  # the helper makes tensors on the default device
        assert auto_goodness_of_fit(x.cpu(), densities) > 1e-3


def test_has_rsample_follows_the_variables_and_can_be_set():
    assert not td.TreeDensity(chain(2), discrete=[0])().has_rsample
    f = td.TreeDensity(chain(2))()
    assert f().requires_grad
    assert not f.has_rsample_(False).expand((3,))().requires_grad


def test_support():
    support = td.TreeDensity(chain(2))().support
    assert biject_to(support).codomain.event_dim == transform_to(support).codomain.event_dim == 1
    mixed = td.TreeDensity(chain(2), discrete={1: 3})().support
    rows = torch.tensor([[0.5, 2], [torch.nan, torch.nan], [0.5, 3], [0.5, 0.5], [torch.inf, 0]])
    assert mixed.check(rows).tolist() == [True, True, False, False, False]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("elbo", [Trace_ELBO, JitTrace_ELBO])
def test_svi_reaches_the_maximum_likelihood(elbo):
    x = gaussian_chain(300, 3, dtype=torch.float32) + 1
    density = td.TreeDensity(chain(3), factor="gaussian")

    def model(x):
        pyro.module("density", density)
        with pyro.plate("rows", len(x)):
            pyro.sample("x", density(), obs=x)

    svi = SVI(model, lambda x: None, pyro.optim.Adam({"lr": 0.05}), elbo())
    for _ in range(200):
        svi.step(x)
    best = td.fit(x, factor="gaussian", structure=chain(3))
    assert mean_score(density, x) == pytest.approx(mean_score(best, x), abs=0.01)


def test_flow_trains_as_a_guide():
    target = dist.MultivariateNormal(torch.tensor([1.0, -2]), torch.tensor([[1, 0.9], [0.9, 1]]))
    density = td.TreeDensity(chain(2))

    def guide():
        pyro.sample("z", pyro.module("density", density)())

    elbo = Trace_ELBO(num_particles=64, vectorize_particles=True, max_plate_nesting=0)
    svi = SVI(lambda: pyro.sample("z", target), guide, pyro.optim.ClippedAdam({"lr": 0.01, "lrd": 0.985}), elbo)
    losses = [svi.step() for _ in range(200)]
    assert sum(losses[-20:]) / 20 < 0.05


@pytest.mark.parametrize("factor", ["gaussian", "flow"])
def test_serves_as_a_prior(factor):
    prior = td.fit(gaussian_chain(500, 2) + 5, factor=factor, training=td.Training(max_steps=0)).requires_grad_(False)

    def model():
        pyro.sample("z", prior())

    assert_close(AutoNormal(model, init_loc_fn=init_to_mean)()["z"], torch.full((2,), 5.0).double(), atol=1.5, rtol=0)
    mcmc = MCMC(NUTS(model, max_tree_depth=3), num_samples=60, warmup_steps=40, disable_progbar=True)
    mcmc.run()
    assert mcmc.get_samples()["z"].mean().item() == pytest.approx(5, abs=0.7)


def test_transform_serves_pyro():
    f = shaken(td.TreeDensity(chain(3)))()
    transformed = dist.TransformedDistribution(f.base_dist, f.transform)
    with poutine.trace() as traced, poutine.reparam(config={"z": TransformReparam()}):
        z = pyro.sample("z", transformed)
    assert_close(transformed.log_prob(z), f.log_prob(z))
    assert_close(f.transform.inv(z), traced.trace.nodes["z_base"]["value"])


@pytest.mark.parametrize("context", [None, [0.3]])
def test_sites_have_the_joint_density(context):
    model = td.TreeDensity([(0, 1), (1, 2), (0, 3), (2, 3)], discrete={0: 3, 2: 2}, context_size=len(context or []))
    f = shaken(model)(context)
    with poutine.trace() as traced, pyro.plate("rows", 6):
        x = f.sample_sites(["a", "b", "c", "d"])
    assert_close(traced.trace.log_prob_sum(), f.log_prob(x).sum())


def test_sites_can_be_enumerated_and_intervened_on():
    f = shaken(td.TreeDensity(chain(3), discrete={0: 2, 1: 3, 2: 2}), 1)()
    joint = f.log_prob(all_rows([2, 3, 2])).exp().view(2, 3, 2)
    observed = config_enumerate(poutine.condition(f.sample_sites, {"x2": torch.tensor(1)}))
    loss = TraceEnum_ELBO(max_plate_nesting=0).loss(observed, lambda: None)
    assert -loss == pytest.approx(joint[:, :, 1].sum().log().item())
    with pyro.plate("rows", 20_000):
        x = poutine.do(f.sample_sites, {"x1": torch.tensor(2)})()
    expected = torch.stack([joint[1].sum(), joint.new_tensor(2), joint[:, 2, 1].sum() / joint[:, 2].sum()])
    assert_close(x.mean(0), expected, atol=0.015, rtol=0)
