"""Awkward models, posteriors that move, and the guide's own verdict on its fit."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib.forecast import Forecaster, ForecastingModel
from pyro.infer import SVI, JitTrace_ELBO, Trace_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal, init_to_feasible
from torch.testing import assert_close

import tree_density as td
from tests.guide.helpers import from_energy, particles, shaken, train, walk


def horseshoe():
    x = torch.randn(40, 50)
    y = x[:, :3] @ torch.tensor([3, -2, 1.5]) + torch.randn(40)

    def model():
        tau, sigma = pyro.sample("tau", dist.HalfCauchy(0.1)), pyro.sample("sigma", dist.HalfNormal(2.0))
        with pyro.plate("features", 50):
            weights = tau * pyro.sample("lam", dist.HalfCauchy(1.0)) * pyro.sample("z", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 40):
            pyro.sample("y", dist.Normal(weights @ x.T, sigma), obs=y)

    return model


def increments():
    y = (0.1 * torch.randn(80)).cumsum(0) + 0.1 * torch.randn(80) + 2

    def model():
        level = pyro.sample("level", dist.Normal(0.0, 10.0))
        drift, noise = (pyro.sample(name, dist.LogNormal(-2.0, 1.0)) for name in ("drift", "noise"))
        with pyro.plate("times", 80):
            steps = pyro.sample("steps", dist.Normal(0.0, drift))
            pyro.sample("y", dist.Normal(level + steps.cumsum(-1), noise), obs=y)

    return model


@pytest.mark.parametrize("make", [horseshoe, increments])
def test_no_worse_than_mean_field(make):
    model, losses = make(), []
    for guide, steps, rate in (td.AutoTree(model), 100, 0.01), (AutoNormal(model), 300, 0.05):
        train(model, guide, steps, rate=rate)
        losses.append(particles(1000).loss(model, guide))
    assert losses[0] < losses[1] + 2


@pytest.mark.parametrize(
    "energy",
    [
        lambda z: z.square().log1p().sum(-1),
        lambda z: 50 * z.square().sum(-1) - (60 * z).cos().sum(-1),
        lambda z: 50 * z.square().sum(-1) + (10 * z).round().square().sum(-1),
    ],
    ids=["heavy tails", "ripples", "steps"],
)
def test_set_up_is_never_below_the_plain_start(energy):
    model = from_energy(5, energy)
    ours, plain = (
        particles(4000).loss(model, guide)
        for guide in (td.AutoTree(model), AutoNormal(model, init_loc_fn=init_to_feasible))
    )
    assert ours < plain + 0.5


def test_restarts_differ_and_equal_seeds_agree():
    starts = []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        guide = td.AutoTree(from_energy(8, lambda z: 4 * (z.square() - 4).square().sum(-1)), setup_rounds=9)
        guide()
        starts.append(guide.median()["z"])
    assert torch.equal(starts[0], starts[1])
    assert not torch.equal(starts[0].sign(), starts[2].sign())


def test_the_guide_follows_a_learned_parameter():
    x = torch.randn(2000) + 1
    y = 2 + x + 0.5 * torch.randn(2000)

    def model():
        mean = pyro.param("a", torch.tensor(0.0)) + pyro.sample("w", dist.Normal(0.0, 10.0)) * x
        pyro.sample("y", dist.Normal(mean, 0.5).to_event(1), obs=y)

    train(model, guide := td.AutoTree(model), 600, rate=0.05)
    assert guide.median()["w"].item() == pytest.approx(1, abs=0.06)
    assert pyro.param("a").item() == pytest.approx(2, abs=0.1)


def test_the_guide_forgets_its_first_minibatch():
    x, truth = torch.randn(100_000, 3), torch.tensor([1, -1, 2.0])
    y = dist.Bernoulli(logits=x @ truth).sample()

    def model(rows):
        w = pyro.sample("w", dist.Normal(torch.zeros(3), 5.0).to_event(1))
        with pyro.plate("rows", len(rows)), poutine.scale(scale=len(x) / len(rows)):
            pyro.sample("y", dist.Bernoulli(logits=x[rows] @ w), obs=y[rows])

    svi = SVI(model, guide := td.AutoTree(model), pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())
    for _ in range(600):
        svi.step(torch.randint(len(x), (64,)))
    assert_close(guide.median()["w"], truth, atol=0.2, rtol=0)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_one_learning_rate_follows_new_data_at_any_scale(unit):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 10 * unit))
        pyro.sample("y", dist.Normal(mean, unit).expand([2500]).to_event(1), obs=y)

    guide, noise = td.AutoTree(model), torch.randn(2500)
    guide(unit * (noise + 3))
    train(model, guide, 500, unit * (noise + 2), rate=0.01)  # 50 standard deviations away
    loc, scale = guide._loc_scale()
    assert loc.item() / unit == pytest.approx(2 + noise.mean().item(), abs=0.02)
    assert scale.item() / unit == pytest.approx(0.02, rel=0.5)


def test_quantiles_of_a_simplex_are_its_marginals():
    guide = td.AutoTree(lambda: pyro.sample("shares", dist.Dirichlet(torch.tensor([10.0, 20.0, 30.0]))))
    guide()
    levels, draws = torch.tensor([0.05, 0.5, 0.95]), dist.Dirichlet(torch.tensor([10.0, 20.0, 30.0])).sample((20_000,))
    assert_close(guide.quantiles(levels.tolist())["shares"], draws.quantile(levels, 0), atol=0.02, rtol=0)
    assert guide.median()["shares"].sum().item() == pytest.approx(1)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_traced_flow_has_the_loss_of_the_plain_one():
    guide, losses = shaken(td.AutoTree(model := lambda: walk(2), factor="flow"), amount=0.05), []
    for elbo in JitTrace_ELBO(), Trace_ELBO():
        elbo.differentiable_loss(model, guide)
        torch.manual_seed(1)
        losses.append(elbo.differentiable_loss(model, guide).item())
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)


def test_forecaster_continues_a_walk():
    class Walk(ForecastingModel):
        def model(self, zero_data, covariates):
            with self.time_plate:
                steps = pyro.sample("steps", dist.Normal(torch.zeros(1), 1.0).to_event(1))
            self.predict(dist.Normal(0.0, 0.1), steps.cumsum(-2))

    data, model = torch.randn(20, 1).cumsum(0), Walk()
    options = {"num_steps": 2, "log_every": 0, "learning_rate": 1e-3}
    forecaster = Forecaster(model, data, torch.zeros(20, 0), guide=td.AutoTree(model), **options)
    future = forecaster(data, torch.zeros(24, 0), num_samples=2000)[..., 0]
    assert_close(future.mean(0), data[-1].expand(4), atol=0.2, rtol=0)
    assert_close(future.std(0), torch.arange(1.0, 5).sqrt(), atol=0, rtol=0.1)


@pytest.mark.parametrize("size", [3, 70])
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
def test_a_step_that_is_not_finite_warns_and_spoils_nothing(bad, size):
    def model(weight):
        pyro.factor("extra", weight * pyro.sample("x", dist.Normal(torch.zeros(size), 1.0).to_event(1)).sum())

    svi = SVI(model, guide := td.AutoTree(model), pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    svi.step(0.0)
    with pyro.validation_enabled(False), pytest.warns((RuntimeWarning, UserWarning)) as caught:
        svi.step(bad)
    assert any("AutoTree ignored a gradient" in str(warning.message) for warning in caught)
    for _ in range(30):
        svi.step(1.0)
    assert 0.05 < guide.median()["x"].mean() < 1


@pytest.mark.parametrize("size", [2, 70])
def test_a_density_that_is_nowhere_finite_keeps_the_plain_start(size):
    guide = td.AutoTree(model := from_energy(size, lambda z: z.square().sum(-1) * math.inf), setup_rounds=3)
    with pyro.validation_enabled(False), pytest.warns(RuntimeWarning, match="ignored a gradient"):
        train(model, guide, 1)
    assert_close(guide._loc_scale(), (torch.zeros(size), torch.full((size,), 0.1)), atol=1e-4, rtol=0)


def test_a_model_without_latents_trains_its_parameters():
    def model():
        pyro.sample("y", dist.Normal(pyro.param("mean", torch.tensor(0.0)), 1.0), obs=torch.tensor(1.0))

    train(model, guide := td.AutoTree(model), 60, rate=0.1)
    assert pyro.param("mean").item() == pytest.approx(1, abs=0.1)
    assert guide() == guide.median() == {}


@pytest.mark.parametrize("factor", ["gaussian", "flow"])
def test_everything_in_the_store_has_a_gradient(factor):
    guide = shaken(td.AutoTree(walk, factor=factor, structure=[(0, 1), (0, 2), (0, 3), (1, 2)]), 4)
    stored, seen = dict(pyro.get_param_store().named_parameters()), []
    for leaf in stored.values():
        leaf.register_hook(seen.append)
    gradients = torch.autograd.grad(Trace_ELBO().differentiable_loss(walk, guide, 4), list(stored.values()))
    assert len(seen) == len(stored) >= 3
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


def test_an_exact_fit_has_constant_weights_and_the_evidence():
    y = torch.randn(5)

    def model():
        pyro.sample("y", dist.Normal(pyro.sample("mean", dist.Normal(0.0, 2.0)), 1.0).expand([5]).to_event(1), obs=y)

    diagnosis = td.AutoTree(model).diagnose()
    evidence = dist.MultivariateNormal(torch.zeros(5), torch.eye(5) + 4).log_prob(y)
    assert diagnosis.elbo == pytest.approx(evidence.item(), abs=1e-3)
    assert diagnosis.pareto_k == -math.inf and "is good" in repr(diagnosis)
    assert diagnosis.effective_draws == pytest.approx(diagnosis.draws)


def test_pareto_k_of_a_narrow_guide_has_its_closed_form():
    guide = td.AutoTree(from_energy(1, lambda z: z.square().sum(-1) / 2), init_scale=0.8, setup_rounds=0)
    assert guide.diagnose().pareto_k == pytest.approx(1 - 0.8**2, abs=0.2)


@pytest.mark.parametrize(
    "energy",
    [
        lambda z: z.square().log1p().sum(-1),
        lambda z: z[..., 0] ** 2 / 18 + 0.5 * (z[..., 1:] * (-z[..., :1]).exp()).square().sum(-1) + 9 * z[..., 0],
    ],
    ids=["heavy tails", "funnel"],
)
def test_a_poor_fit_is_flagged(energy):
    diagnosis = td.AutoTree(from_energy(10, energy)).diagnose()
    assert diagnosis.pareto_k > 0.5 and "is good" not in repr(diagnosis)


def test_diagnosis_sums_out_enumerated_sites():
    y, shifts = torch.randn(6), torch.tensor([-0.5, 0.5])

    @config_enumerate
    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 6):
            pyro.sample("y", dist.Normal(mean + shifts[pyro.sample("kind", dist.Categorical(torch.ones(2)))], 1), obs=y)

    grid = torch.linspace(-5, 5, 1001)
    likelihood = dist.Normal(grid[:, None, None] + shifts, 1.0).log_prob(y[:, None]).exp().mean(2).prod(1)
    evidence = torch.trapezoid(likelihood * dist.Normal(0.0, 1.0).log_prob(grid).exp(), grid).log()
    assert td.AutoTree(model, setup_rounds=6).diagnose().elbo == pytest.approx(evidence.item(), abs=0.02)


def bounded():
    pyro.sample("inner", dist.Uniform(0.0, pyro.sample("edge", dist.LogNormal(0.0, 1.0))))


def sequential():
    for i in pyro.plate("turns", 2):
        pyro.sample(f"x{i}", dist.Normal(0.0, 1.0))


def sometimes():
    if pyro.sample("x", dist.Normal(0.0, 1.0)) == 0:
        pyro.sample("rare", dist.Normal(0.0, 1.0))


def sometimes_more():
    if pyro.sample("x", dist.Normal(0.0, 1.0)) != 0:
        pyro.sample("extra", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: pyro.sample("coin", dist.Bernoulli(0.5)), "'coin' is discrete and not enumerated"),
        (lambda: pyro.sample("n", dist.Poisson(2.0), infer={"enumerate": "parallel"}), "'n' is discrete"),
        (lambda: pyro.sample("way", dist.ProjectedNormal(torch.ones(3))), "'way' has the support"),
        (bounded, "support of the site 'inner' depends on other latents"),
        (sequential, "'x0' is in the sequential plate 'turns'"),
        (sometimes, "'rare' is not sampled in every call"),
        (sometimes_more, "'extra' is not sampled in every call"),
    ],
)
def test_an_unsupported_site_is_named(model, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        td.AutoTree(model)()
