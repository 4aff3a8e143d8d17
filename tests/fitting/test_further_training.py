"""`td.train`."""

import copy
import math

import pytest
import torch
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import tree_density as td
from tests.helpers import BRIEF, START, all_rows, chain, code_chain, gaussian_chain, mean_score, mixed_rows, with_gaps

LONGER = td.Training(max_steps=200)


def chain_score(x, correlation=0.8):
    """The true mean log-density of rows from `gaussian_chain`."""
    places = torch.arange(x.shape[1]).double()
    return MultivariateNormal(0 * places, correlation ** (places - places[:, None]).abs()).log_prob(x).mean().item()


@pytest.mark.parametrize("factor", ["gaussian", "neural", "flow"])
@pytest.mark.parametrize(("shift", "correlation"), [(0, 0.6), (50, -0.8)], ids=["near", "far"])
def test_a_fitted_model_follows_new_rows(factor, shift, correlation):
    model = td.fit(gaussian_chain(500, 3), factor=factor, training=BRIEF)
    x, test = gaussian_chain(4000, 3, correlation).chunk(2)
    truth = chain_score(test, correlation)
    assert mean_score(model, test + shift) < truth - 0.15
    assert mean_score(td.train(model, x + shift, training=LONGER), test + shift) == pytest.approx(truth, abs=0.01)


def test_what_was_learned_is_kept_when_the_new_rows_are_few():
    x = torch.randn(4100, 2)
    x[:, 1] = x[:, 0] ** 2 + 0.3 * x[:, 1]
    old, test, new = x.split(2000)
    model = td.fit(old, factor="neural", structure=[(0, 1)], training=LONGER)
    before = mean_score(model, test)
    assert before > -1.75  # the truth is -1.63, and a linear start scores -3.2
    assert mean_score(td.train(model, new, training=LONGER), test) > before - 0.02


@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize("factor", ["gaussian", "flow"])
def test_a_built_model_is_trained_in_any_units(factor, share):
    x, test = gaussian_chain(4000, 3).chunk(2)
    model = td.train(td.TreeDensity(chain(3), factor=factor), with_gaps(500 + 20 * x, share), training=BRIEF)
    assert model.loc.dtype == torch.float32
    assert mean_score(model, 500 + 20 * test) + 3 * math.log(20) == pytest.approx(chain_score(test), abs=0.03)


@pytest.mark.parametrize(("family", "share"), [("table", 0), ("table", 0.3), ("logistic", 0)])
def test_a_built_discrete_model_reaches_the_true_probabilities(family, share):
    model = td.TreeDensity(chain(3), discrete=dict.fromkeys(range(3), 3), discrete_factor=family)
    td.train(model, with_gaps(code_chain(4000, [3] * 3).float(), share))
    rows = all_rows([3] * 3)
    truth = (0.6 * (rows.diff() == 0) + 0.4 / 3).prod(1) / 3
    assert truth @ (truth.log() - model().log_prob(rows)) < 0.01


@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize("is_fitted", [False, True])
def test_a_mixture_learns_its_weights_and_centres(is_fitted, share):
    def rows(chance):
        return torch.randn(2000, 3) + 6 * (torch.rand(2000, 1) < chance)

    options = {"structure": td.Structure([()] * 3), "factor": "gaussian", "components": 2}
    model = td.fit(rows(0.5), **options) if is_fitted else td.TreeDensity(**options)
    f = td.train(model, with_gaps(rows(0.8), share), training=LONGER)()
    weights, order = model.mixing.softmax(0).sort()
    assert weights.tolist() == pytest.approx([0.2, 0.8], abs=0.03)
    assert_close(f.component(order).mean, torch.tensor([[0.0] * 3, [6.0] * 3]), atol=0.2, rtol=0)


@pytest.mark.parametrize("is_fitted", [False, True])
def test_a_context_is_followed(is_fitted):
    (x, test), context = gaussian_chain(4000, 2).chunk(2), torch.randn(2000, 1).double()
    options = {"structure": chain(2), "factor": "gaussian"}
    model = (
        td.fit(x + 1.5 * context, context=context, **options)
        if is_fitted
        else td.TreeDensity(**options, context_size=1)
    )
    td.train(model, x + 2 * context, context=context, training=LONGER)
    assert mean_score(model, test + 2 * context, context) == pytest.approx(chain_score(test), abs=0.02)


def test_weights_are_followed():
    model = td.TreeDensity(chain(2), discrete=[0, 1])
    td.train(model, all_rows([2, 2]), weights=torch.tensor([4000, 1000, 2000, 3000]))
    assert model().log_prob(all_rows([2, 2])).exp().tolist() == pytest.approx([0.4, 0.1, 0.2, 0.3], abs=0.01)


@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize("components", [1, 2])
def test_frozen_parameters_stay_while_the_others_move(components, share):
    model = td.fit(gaussian_chain(300, 3), factor="gaussian", components=components)
    frozen = [name for name, _ in model.named_parameters() if "log_scale" in name or name == "mixing"]
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    before, x = copy.deepcopy(model), gaussian_chain(1000, 3) + 1
    td.train(model, with_gaps(x, share), training=LONGER)
    for name in *frozen, "loc", "scale":
        assert torch.equal(model.state_dict()[name], before.state_dict()[name])
    assert [name for name, tensor in model.named_parameters() if not tensor.requires_grad] == frozen
    assert mean_score(model, x) > mean_score(before, x) + 0.4


def test_the_free_parameters_reach_their_maximum():
    model, x = td.fit(gaussian_chain(1000, 3), factor="gaussian"), gaussian_chain(1000, 3)
    for name, tensor in model.named_parameters():
        tensor.requires_grad_("log_scale" not in name)
    assert mean_score(td.train(model, x + 1), x + 1) == pytest.approx(chain_score(x), abs=0.015)


@pytest.mark.parametrize("shift", [0.3, 50])
def test_training_is_in_place_and_repeats_and_keeps_the_structure(shift):
    structure = td.Structure([(2,), (), ()], ["a", "b", "c"])  # not the one that the rows favour
    model = td.fit(gaussian_chain(300, 3), structure=structure, factor="neural", training=BRIEF)
    twin, parameters, x = copy.deepcopy(model), list(model.parameters()), gaussian_chain(1000, 3) + shift
    before, state = mean_score(model, x), torch.get_rng_state()
    assert td.train(model, x, training=BRIEF, seed=3) is model
    assert torch.equal(torch.get_rng_state(), state)
    assert mean_score(model, x) > before + 0.02
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert (model.structure, model.structure.names) == (structure, structure.names)
    assert_close(td.train(twin, x, training=BRIEF, seed=3).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_model_stays_as_it_was_without_steps_or_a_held_out_gain():
    x = gaussian_chain(1000, 3)
    model = td.fit(x, factor="gaussian")
    before = copy.deepcopy(model.state_dict())
    for options in {"training": START}, {"training": BRIEF, "validation": x}:
        assert_close(td.train(model, x + 1, **options).state_dict(), before, rtol=0, atol=0)


def test_no_time_leaves_a_model_no_worse():
    x = with_gaps(gaussian_chain(300, 3), 0.2)
    model = td.fit(x, factor="gaussian", components=2)
    before = mean_score(model, x)
    assert mean_score(td.train(model, x, training=td.Training(max_seconds=0)), x) >= before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"model": td.TreeDensity(chain(4))()}, "takes a TreeDensity, not a TreeDistribution"),
        (lambda x: {"x": torch.cat([x, x[:, 1:2]], 1)}, "4 variables, but the data has 5"),
        (lambda x: {"x": x + 1}, "column [03] of x holds"),
        (lambda x: {"x": x.index_fill(1, torch.tensor(1), math.inf)}, "column 1 of x holds inf"),
        (lambda x: {"x": x[:0]}, "no rows"),
        (lambda x: {"x": x[:1]}, "too few distinct rows"),
        (lambda x: {"context": x[:, 1:2]}, "context"),
        (lambda x: {"model": td.TreeDensity(chain(4), context_size=2)}, "needs a context of 2"),
        (lambda x: {"weights": torch.ones(3)}, "weights must have shape"),
        (lambda x: {"validation": x[:, :2]}, "in validation it has 2"),
        (lambda x: {"training": 100}, "must be a td.Training"),
    ],
)
def test_bad_input_names_the_cause_and_leaves_the_model(change, message):
    model, x = td.TreeDensity(chain(4), discrete={0: 3, 3: 2}), mixed_rows(100)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        td.train(**{"model": model, "x": x} | change(x))
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_missing_cells_do_not_hold_a_new_model_near_its_start():
    x, test = code_chain(8000, [3] * 3).float().chunk(2)
    x, model = with_gaps(x, 0.3), td.TreeDensity(chain(3), discrete={0: 3, 1: 3, 2: 3}, discrete_factor="logistic")
    assert mean_score(td.train(model, x), test) == pytest.approx(mean_score(td.fit(x), test), abs=0.015)
