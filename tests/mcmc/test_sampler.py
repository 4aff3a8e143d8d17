"""The parts that know nothing of Pyro: the transitions, the diagnostics and the tape."""

import math

import pytest
import torch
from scipy import stats

from tree_density.mcmc import hmc
from tree_density.mcmc.convergence import Mixing, effective_draws, normal_scores
from tree_density.mcmc.tape import taped


def funnel(x):
    """x[0] is standard normal, and x[1] has the scale exp(x[0])."""
    return -(x[:, 0] ** 2 + (x[:, 1] / x[:, 0].exp()) ** 2) / 2 - x[:, 0]


def funnel_draws(count):
    v, z = torch.randn(2, count, dtype=torch.float64)
    return torch.stack([v, z * v.exp()], 1)


def autoregression(correlation, length, chains):
    noise = torch.randn(length, chains, 1)
    for t in range(1, length):
        noise[t] = correlation * noise[t - 1] + math.sqrt(1 - correlation**2) * noise[t]
    return noise


def test_leapfrog_is_reversible_and_of_second_order():
    density = hmc.with_gradient(funnel)
    start, momentum = hmc.State.at(density, funnel_draws(50)), torch.randn(50, 2, dtype=torch.float64)
    steps = torch.full_like(start.log_density, 0.01)
    end, last, error = hmc.leapfrog(density, start, momentum, steps, 20)
    assert torch.allclose(hmc.leapfrog(density, end, -last, steps, 20)[0].position, start.position)
    finer = hmc.leapfrog(density, start, momentum, steps / 2, 40)[2]
    assert (error / finer).median() == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize("refinements", [0, 2])
def test_transitions_keep_exact_draws_exact(refinements):
    density = hmc.with_gradient(funnel)
    state, diverged = hmc.State.at(density, first := funnel_draws(20_000)), 0
    for _ in range(10):
        state, record = hmc.transition(density, state, torch.full_like(state.log_density, 0.8), 2, refinements)
        diverged += int(record.diverging.sum())
    v, x = state.position.T.cpu()
    assert stats.kstest(v, "norm").pvalue > 0.01 and stats.kstest(x / v.exp(), "norm").pvalue > 0.01
    has_moved = (state.position != first).any(1)[first[:, 0] < -2].double().mean()
    assert (has_moved > 0.9 and diverged < 2000) if refinements else (has_moved < 0.5 and diverged > 4000)


def test_trajectories_last_a_quarter_period_of_the_widest_direction():
    draws = torch.randn(100, 16, 50) + 3 * torch.randn(100, 16, 1) / 50**0.5
    assert hmc.trajectory_length(draws) == pytest.approx(math.pi / 2 * 10**0.5, rel=0.1)


@pytest.mark.parametrize("correlation", [-0.3, 0.0, 0.9])
def test_effective_draws_of_an_autoregression(correlation):
    expected = 1000 * 32 * (1 - correlation) / (1 + correlation)
    assert effective_draws(autoregression(correlation, 1000, 32)).item() == pytest.approx(expected, rel=0.15)


def test_normal_scores_share_ties():
    draws = torch.randint(5, (30, 4, 1)).float()
    expected = stats.norm.ppf((stats.rankdata(draws.flatten().cpu()) - 0.5) / 120)
    assert normal_scores(draws).flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_r_hat_sees_a_superchain_apart_another_spread_and_a_trend():
    draws = torch.randn(200, 16, 4)
    draws[:, :4, 1] += 0.5
    draws[:, :4, 2] *= 2
    draws[:, :, 3] += torch.linspace(0, 1, 200)[:, None]
    assert (Mixing.of(draws).r_hat > 1.01).tolist() == [False, True, True, True]


def test_a_tape_replays_without_calling_the_function():
    calls, weights = [], torch.randn(2, 2)

    def log_density(x):
        calls.append(1)
        return funnel(x @ weights.exp())

    density = hmc.with_gradient(log_density)
    replay, x = taped(density, [torch.randn(5, 2)], [torch.randn(5, 2)]), torch.randn(5, 2) / 4
    expected, before = density(x), len(calls)
    torch.testing.assert_close(replay(x), expected)
    assert len(calls) == before


@pytest.mark.parametrize("branch", [lambda x: x.max() > 9])
def test_a_function_that_branches_on_its_argument_is_not_frozen(branch):
    def function(x):
        return (x + 1 if branch(x) else -x,)

    assert taped(function, [torch.randn(3)], [torch.randn(3)])(torch.full((3,), 10.0))[0].tolist() == [11] * 3
