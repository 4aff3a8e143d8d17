"""The parts that know nothing of Pyro: the transitions, the diagnostics and the tape."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from tree_density.mcmc import hmc
from tree_density.mcmc.convergence import Mixing, effective_draws, normal_scores
from tree_density.mcmc.recording import Recording
from tree_density.mcmc.tape import Tape, taped, vectorised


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
    density = hmc.Density.of(funnel)
    start, momentum = hmc.State.at(density, funnel_draws(50)), torch.randn(50, 2, dtype=torch.float64)
    steps = torch.full_like(start.log_density, 0.01)
    end, last, error = hmc.leapfrog(density, start, momentum, steps, 20)
    assert torch.allclose(hmc.leapfrog(density, end, -last, steps, 20)[0].position, start.position)
    finer = hmc.leapfrog(density, start, momentum, steps / 2, 40)[2]
    assert (error / finer).median() == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize("refinements", [0, 2])
def test_transitions_keep_exact_draws_exact(refinements):
    density = hmc.Density.of(funnel)
    state, diverged = hmc.State.at(density, first := funnel_draws(20_000)), 0
    for _ in range(10):
        state, record = hmc.transition(density, state, torch.full_like(state.log_density, 0.8), 2, refinements)
        diverged += int(record.diverging.sum())
    v, x = state.position.T.cpu()
    assert stats.kstest(v, "norm").pvalue > 0.01 and stats.kstest(x / v.exp(), "norm").pvalue > 0.01
    has_moved = (state.position != first).any(1)[first[:, 0] < -2].double().mean()
    assert (has_moved > 0.9 and diverged < 2000) if refinements else (has_moved < 0.5 and diverged > 4000)


def test_a_jump_in_the_density_does_not_shrink_the_step_for_ever():
    density = hmc.Density.of(lambda x: 3 * (x[:, 0] > 0.5) - x[:, 0] ** 2 / 2)
    state, step = hmc.State.at(density, torch.randn(64, 1)), 1.0
    for number in range(100):
        state, record = hmc.transition(density, state, *hmc.jittered(step, 1.5, state.position))
        step = hmc.adapted_step(step, record.energy_error, 0.95, number)
    assert step > 0.03


def test_trajectories_last_a_quarter_period_of_the_widest_direction():
    draws = torch.randn(100, 16, 50) + 3 * torch.randn(100, 16, 1) / 50**0.5
    assert hmc.trajectory_length(draws - draws.mean((0, 1))) == pytest.approx(math.pi / 2 * 10**0.5, rel=0.1)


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

    density = hmc.Density.of(log_density).both
    replay, x = taped(density, [torch.randn(5, 2)], [torch.randn(5, 2)]), torch.randn(5, 2) / 4
    expected, before = density(x), len(calls)
    torch.testing.assert_close(replay(x), expected)
    assert len(calls) == before


@pytest.mark.parametrize(
    "branch",
    [
        lambda x: x.max() > 9,
        lambda x: max(x.tolist()) > 9,
        lambda x: x.cpu().numpy().max() > 9,
        lambda x: len(x[x > 9]),
        lambda x: torch.tensor([x[0] > 9]),
        lambda x: torch.Tensor([x[0] > 9]),
        lambda x: torch.arange(2)[[(x[0] > 9).long()], ...],
    ],
)
def test_a_function_that_branches_on_its_argument_is_not_frozen(branch):
    def function(x):
        return (x + 1 if branch(x) else -x,)

    assert taped(function, [torch.randn(3)], [torch.randn(3)])(torch.full((3,), 10.0))[0].tolist() == [11] * 3


def grouped_rows(x):
    groups = torch.arange(5000) % 3 - 1
    return dist.Normal(x[groups], x[0].exp()).expand([5000]).log_prob(groups / 2).sum()


def filled_in(x):
    values, total = torch.zeros(3), torch.tensor(1.0)
    for t in range(1, 3):
        values[t] = (values[t - 1] + x[t]).sin()
        total += values[t].clone() ** 2
    return total


def written_over_a_repeat(x):
    values = 2 * x[0].expand(3)
    values[1] = x[1]
    return values.square().sum()


def masked(x):
    values = 1 * x
    values[x < 0] = 0.5
    return values.square().sum()


def looked_up(x):
    table, place = x[:, None] * x.exp(), x.argmax()
    return table[place, -1] + table[None, ..., place - 3].square().sum() + table[torch.arange(2), place].sum()


def hidden_markov(x):
    return dist.DiscreteHMM(x, x.diag(), dist.Normal(x, 1.0)).log_prob(torch.arange(4.0))


@pytest.mark.parametrize(
    "log_density", [grouped_rows, filled_in, written_over_a_repeat, masked, looked_up, hidden_markov]
)
@pyro.validation_enabled(False)
def test_a_recording_at_one_point_gives_the_values_and_gradients_of_a_batch(log_density):
    one, x = hmc.Density.of(log_density).both, torch.randn(4, 3)
    expected = tuple(map(torch.stack, zip(*map(one, x), strict=True)))
    tape = Tape(Recording.of(vectorised(Recording.of(one, [torch.randn(3)])), [torch.randn(4, 3)]))
    torch.testing.assert_close(tape(x), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(tape.only(slice(1, 2))(x), expected[1:], rtol=1e-4, atol=1e-4)


def test_a_singular_matrix_spoils_only_its_own_chain():
    tape = Tape(Recording.of(lambda x: (torch.linalg.cholesky(x),), [torch.ones(2, 1, 1)]))
    (roots,) = tape(torch.tensor([4.0, -1.0]).view(2, 1, 1))
    assert roots[0] == 2 and roots[1].isnan()
