import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive, config_enumerate
from scipy import stats

import tree_density as td


def assert_moments(draws, mean, std):
    """Within four standard errors of 400 effective draws."""
    assert ((draws.mean(0) - mean).abs() < 0.2 * std).all()
    assert ((draws.std(0) / std - 1).abs() < 0.15).all()


def regression(x, y=None):
    weights = pyro.sample("weights", dist.Normal(0.0, 3.0).expand([2]).to_event(1))
    mean = pyro.deterministic("mean", x @ weights)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean, 0.5), obs=y)


@pytest.fixture(scope="module")
def solved(request):
    with torch.device(request.config.getoption("--device")):
        torch.manual_seed(0)
        x = torch.randn(30, 2) + 3
        y = x @ torch.tensor([1.0, -2.0]) + 0.5 * torch.randn(30)
        precision = x.T @ x / 0.25 + torch.eye(2) / 9
        exact = dist.MultivariateNormal(torch.linalg.solve(precision, x.T @ y / 0.25), precision_matrix=precision)
        return td.infer(regression, (x,), {"y": y}, seed=0), exact, x, y


def test_a_regression_has_its_closed_form(solved):
    result, exact, x, _ = solved
    assert result.converged and not result.problems and not result.divergences
    draws = result.get_samples()
    assert_moments(draws["weights"], exact.mean, exact.stddev)
    assert torch.allclose(draws["mean"], draws["weights"] @ x.T, atol=1e-4)
    assert torch.equal(result.get_samples(group_by_chain=True)["weights"].flatten(0, 1), draws["weights"])


def test_the_summary_is_a_mapping_that_prints_as_a_table(solved):
    result, exact, *_ = solved
    summary = result.summary(0.8)
    assert ((summary["weights"]["90%"] - exact.mean) / exact.stddev - 1.2816).abs().max() < 0.15
    assert summary["weights"]["ess"].min() >= 400 and summary["weights"]["r_hat"].max() < 1.01
    lines = str(summary).splitlines()
    assert lines[0].split() == ["mean", "std", "10%", "50%", "90%", "ess", "r_hat"]
    assert lines[2].split()[0] == "weights[1]" and "more)" in lines[-1]


def test_predictive_computes_deterministic_sites_afresh(solved):
    draws = {name: value[:20] for name, value in solved[0].get_samples().items()}
    predicted = Predictive(regression, draws)(torch.eye(2))
    assert torch.equal(predicted["mean"].squeeze(), draws["weights"]) and predicted["y"].shape == (20, 2)


def test_the_guide_is_the_posterior_and_leaves_the_store_alone_until_used(solved):
    result, exact, x, y = solved
    assert not list(pyro.get_param_store())
    assert torch.allclose(result.guide.get_posterior().mean, exact.mean, atol=0.01)
    assert result.guide.diagnose(x, y).effective_draws > 3900


@pytest.mark.filterwarnings("ignore")
def test_arviz_gets_the_draws_and_the_statistics(solved):
    arviz, result = pytest.importorskip("arviz"), solved[0]
    data = result.to_arviz()
    assert data.posterior["weights"].shape == result.get_samples(group_by_chain=True)["weights"].shape
    assert data.sample_stats["diverging"].shape == data.posterior["weights"].shape[:2]
    assert data.observed_data["y"].shape == (30,)
    assert float(arviz.ess(data)["weights"].min()) > 400


def test_a_seed_fixes_the_draws_and_leaves_the_global_stream_alone(solved):
    result, _, x, y = solved
    before = torch.get_rng_state()
    again = td.infer(regression, (x, y), seed=0)
    assert torch.equal(before, torch.get_rng_state())
    assert torch.allclose(again.get_samples()["weights"], result.get_samples()["weights"], atol=1e-4)


def test_constrained_sites_have_their_closed_forms():
    counts = torch.tensor([7.0, 2.0, 1.0])

    def model():
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.sample("counts", dist.Multinomial(10, shares), obs=counts)
        pyro.sample("rate", dist.Gamma(pyro.param("shape", torch.tensor(3.0)), 2.0))
        pyro.sample("root", dist.LKJCholesky(2, torch.tensor(2.0)))

    draws, shares = td.infer(model, seed=0).get_samples(), dist.Dirichlet(counts + 1)
    assert_moments(draws["shares"], shares.mean, shares.stddev)
    assert_moments(draws["rate"], 1.5, 3**0.5 / 2)
    assert_moments(draws["root"][:, 1, 0], 0.0, 5**-0.5)


def test_enumerated_sites_are_summed_out_and_then_drawn():
    y = torch.tensor([-0.3, 0.2, 1.4, 2.5, 3.1, 3.6])

    @config_enumerate
    def model():
        shift = pyro.sample("shift", dist.Normal(3.0, 1.0))
        with pyro.plate("rows", len(y)):
            is_shifted = pyro.sample("is_shifted", dist.Bernoulli(0.4))
            pyro.sample("y", dist.Normal(shift * is_shifted, 1.0), obs=y)

    grid = torch.linspace(-3, 9, 2001)
    shifted, plain = 0.4 * (-((y - grid[:, None]) ** 2) / 2).exp(), 0.6 * (-(y**2) / 2).exp()
    weights = ((shifted + plain).log().sum(1) - (grid - 3) ** 2 / 2).softmax(0)
    draws, mean = td.infer(model, seed=0).get_samples(), weights @ grid
    assert_moments(draws["shift"], mean, (weights @ (grid - mean) ** 2).sqrt())
    assert torch.allclose(draws["is_shifted"].mean(0), weights @ (shifted / (shifted + plain)), atol=0.04)


def test_the_states_of_a_markov_chain_are_drawn_jointly():
    y, moves = torch.tensor([0.2, 1.5, 0.9]), torch.tensor([[0.9, 0.1], [0.2, 0.8]])

    @config_enumerate
    def model():
        pyro.sample("apart", dist.Normal(0.0, 1.0))
        state = 0
        for t in pyro.markov(range(3)):
            state = pyro.sample(f"state {t}", dist.Categorical(moves[state]))
            pyro.sample(f"y {t}", dist.Normal(2.0 * state, 1.0), obs=y[t])

    a, b, c = paths = torch.cartesian_prod(*[torch.arange(2)] * 3).T
    expected = moves[0, a] * moves[a, b] * moves[b, c] * (-((y - 2 * paths.T) ** 2).sum(1) / 2).exp()
    draws = td.infer(model, seed=0).get_samples()
    counts = (4 * draws["state 0"] + 2 * draws["state 1"] + draws["state 2"]).bincount(minlength=8)
    assert torch.allclose(counts / counts.sum(), expected / expected.sum(), atol=0.025)


def test_a_centred_hierarchy_reaches_the_neck_of_its_funnel():
    y, noise = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12]), torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])

    def model():
        tau = pyro.sample("tau", dist.LogNormal(1.0, 1.0))
        with pyro.plate("schools", 8):
            pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Normal(0.0, tau)), noise), obs=y)

    grid = torch.linspace(-6, 8, 2001)
    marginal = dist.Normal(0.0, grid.exp()[:, None].hypot(noise)).log_prob(y).sum(1)
    weights = (marginal - (grid - 1) ** 2 / 2).softmax(0)
    mean = weights @ grid
    assert_moments(td.infer(model, seed=0).get_samples()["tau"].log(), mean, (weights @ (grid - mean) ** 2).sqrt())


def test_ranks_are_uniform_under_simulation_based_calibration():
    """Each of many data sets has its own latents, so one call gives all of their posteriors."""

    def model(y=None):
        with pyro.plate("data sets", 120):
            mu, tau = pyro.sample("mu", dist.Normal(0.0, 1.0)), pyro.sample("tau", dist.LogNormal(-0.5, 0.4))
            with pyro.plate("groups", 3):
                theta = pyro.deterministic("theta", mu + tau * pyro.sample("z", dist.Normal(0.0, 1.0)), 0)
                pyro.sample("y", dist.Normal(theta, 1.0), obs=y)

    truth = {name: node.get("value") for name, node in pyro.poutine.trace(model).get_trace().nodes.items()}
    draws = td.infer(model, (truth["y"],), seed=0).get_samples()
    for values in draws, truth:  # the fit to the data catches a sampler that returns the prior
        values["misfit"] = (values["theta"] - truth["y"]).square().sum(-2)
    for name in "mu", "tau", "misfit":
        assert stats.kstest((draws[name] < truth[name]).double().mean(0).cpu(), "uniform").pvalue > 0.01


def test_a_model_that_branches_still_works_and_is_told_why_it_is_slow():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("right", -(x**2) / 2 if x > 0 else 0 * x)

    with pytest.warns(UserWarning, match="cannot be vectorised.*control flow"):
        result = td.infer(model, draws=100, seed=0)
    assert result.converged
    assert (result.get_samples()["x"] > 0).double().mean().item() == pytest.approx(1 / (1 + 2**0.5), abs=0.08)


def failed(model, match, **options):
    with pytest.warns(UserWarning, match=match):
        result = td.infer(model, seed=0, **options)
    assert not result.converged and "Not converged" in repr(result)
    return result


def test_separate_modes_fail_the_verdict():
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("root", dist.Normal(0.0, 3.0)) ** 2, 0.1), obs=torch.tensor(4.0))

    failed(model, "chains disagree.*'root'")


def test_a_far_mode_that_the_prior_reaches_fails_the_verdict():
    def model():
        pyro.sample(
            "y", dist.Normal((pyro.sample("x", dist.Normal(0.0, 30.0)) - 15).abs(), 1.0), obs=torch.tensor(15.0)
        )

    failed(model, "chains disagree.*'x'")


def test_chains_that_drift_without_bound_fail_the_verdict():
    def model():
        pyro.sample("fine", dist.Normal(0.0, 1.0))
        pyro.sample("loose", dist.Normal(0.0, 1.0).mask(False))

    assert "'fine'" not in " ".join(failed(model, "'loose'").problems)


def test_a_hard_edge_fails_the_verdict():
    def model():
        pyro.factor("wall", torch.where(pyro.sample("x", dist.Normal(0.0, 1.0)) < 1, 0.0, -math.inf))

    assert failed(model, "diverged.*'x'").divergences


def test_a_run_out_of_time_says_so_and_has_draws(solved):
    result = failed(lambda: regression(*solved[2:]), "max_seconds", max_seconds=1e-6)
    assert result.get_samples()["weights"].isfinite().all() and "weights[0]" in str(result.summary())


def not_a_number():
    pyro.factor("broken", (-1 - pyro.sample("x", dist.Normal(0.0, 1.0)) ** 2).log())


def subsampled():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 10, subsample_size=3):
        pyro.sample("y", dist.Normal(x, 1.0), obs=torch.zeros(3))


def with_a_site_in_its_tail():
    if pyro.sample("x", dist.Normal(0.0, 1.0)) > 1.5:
        pyro.sample("extra", dist.Normal(0.0, 1.0))


def with_numpy_noise(noise=np.random.default_rng(0)):  # noqa: B008
    pyro.sample("x", dist.Normal(noise.normal(), 1.0))


class OddSupport(dist.Normal):
    support = dist.constraints.Constraint()


def outside_the_support():
    pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(2.0, 1.0))), obs=torch.tensor(0.5))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (not_a_number, "not finite at any.*nan at the site 'broken'"),
        (subsampled, "'y' is in the subsampled plate 'rows'"),
        (outside_the_support, "site 'y'"),
        (lambda: pyro.sample("coin", dist.Bernoulli(0.5)), "'coin' is discrete and not enumerated"),
        (lambda: pyro.sample("x", dist.Normal(torch.randn(()), 1.0)), "draws random numbers"),
        (with_numpy_noise, "draws random numbers"),
        (with_a_site_in_its_tail, "'extra' is not sampled in every call"),
        (lambda: pyro.sample("x", OddSupport(0.0, 1.0)), "'x' has the support"),
        (lambda: None, "no continuous latent"),
    ],
)
@pytest.mark.filterwarnings("ignore:the model cannot be vectorised")
def test_a_bad_model_is_refused_with_its_cause(model, message):
    with pytest.raises(ValueError, match=message):
        td.infer(model)


@pytest.mark.parametrize("option", [{"args": torch.zeros(2)}, {"draws": 0}, {"max_seconds": -1}, {"seed": 0.5}])
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        td.infer(regression, **option)
