"""Saving, restoring and resetting a guide, and the state that version 0.2 saved."""

import copy
import io
import pickle
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive
from pyro.infer.autoguide import AutoGuideList
from safetensors.torch import load_file
from torch.distributions import constraints
from torch.testing import assert_close

import tree_density as td
from tests.guide.helpers import shaken, train, walk


def shuffled_walk(order):
    level = pyro.sample("level", dist.Normal(0.0, 1.0))
    x = pyro.sample("x", dist.Normal(level.expand(len(order)), 5.0).to_event(1))
    pyro.factor("links", -0.5 * x[..., order].diff().square().sum(-1))


def made(in_list):
    if not in_list:
        return td.AutoTree(shuffled_walk, setup_rounds=3)
    guide = AutoGuideList(shuffled_walk)
    for name in "level", "x":
        guide.append(td.AutoTree(poutine.block(shuffled_walk, expose=[name]), setup_rounds=0))
    return guide


def draw(guide, order):
    torch.manual_seed(1)
    with torch.no_grad():
        return guide(order)


def reloaded(anything):
    torch.save(anything, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def reload_store():
    state = reloaded(pyro.get_param_store().get_state())
    pyro.clear_param_store()
    pyro.get_param_store().set_state(state)


@pytest.mark.parametrize("in_list", [False, True])
@pytest.mark.parametrize("is_set_up", [False, True])
@pytest.mark.parametrize("route", ["file", "state", "state_dict"])
def test_restoring_brings_the_tree_that_was_trained(route, is_set_up, in_list, tmp_path):
    order, other = torch.randperm(70), torch.arange(70)
    trained, store = shaken(made(in_list), order), pyro.get_param_store()
    structure, before = (trained[1] if in_list else trained).structure, draw(trained, order)
    store.save(tmp_path / "store")
    state, state_dict = store.get_state(), copy.deepcopy(trained.state_dict())
    pyro.clear_param_store()
    guide = made(in_list)
    if is_set_up:
        guide(other)
    if route == "file":
        store.set_state(torch.load(tmp_path / "store", weights_only=False))
    elif route == "state":
        store.set_state(state)
    else:
        guide.load_state_dict(state_dict)
    guide(other)
    assert (guide[1] if in_list else guide).structure == structure
    assert_close(draw(guide, order), before, rtol=0, atol=0)
    train(shuffled_walk, guide, 2, order)
    assert not torch.equal(draw(guide, order)["x"], before["x"])
    assert {id(leaf) for _, leaf in store.named_parameters()} == {id(leaf) for leaf in guide.parameters()}


@pytest.mark.parametrize("in_list", [False, True])
@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_trains_apart_from_its_original(duplicate, clears, in_list):
    order = torch.randperm(70)
    original = shaken(made(in_list), order)
    before, guide = draw(original, order), duplicate(original)
    if clears:
        pyro.clear_param_store()
    assert_close(draw(guide, order), before, rtol=0, atol=0)
    train(shuffled_walk, guide, 2, order)
    assert not torch.equal(draw(guide, order)["x"], before["x"])
    assert_close(draw(original, order), before, rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_from_before_the_first_call_sets_itself_up(duplicate):
    assert duplicate(td.AutoTree(walk))._loc_scale(1)[1].item() == pytest.approx(5, rel=1e-3)


def test_a_deep_copy_keeps_its_model_and_a_pickle_does_not():
    guide = shaken(td.AutoTree(walk), 3)
    assert copy.deepcopy(guide).diagnose(3) == guide.diagnose(3)
    for call in reloaded(guide).reset, reloaded(guide).diagnose:
        with pytest.raises(RuntimeError, match="pickled guide has no model"):
            call()


def test_a_guide_made_again_is_restored_or_says_so():
    summary = shaken(td.AutoTree(walk), 3).median()
    reload_store()
    assert_close(td.AutoTree(walk).median(3), summary, rtol=0, atol=0)
    with pytest.warns(UserWarning, match="not restored"):
        td.AutoTree(walk)(3)


def test_a_snapshot_of_the_store_rolls_training_back():
    guide = shaken(td.AutoTree(walk), 3)
    summary, snapshot = guide.median(), copy.deepcopy(pyro.get_param_store().get_state())
    train(walk, guide, 3, 3)
    pyro.get_param_store().set_state(snapshot)
    assert_close(guide.median(), summary, rtol=0, atol=0)


@pytest.mark.parametrize(("size", "factor"), [(4, "gaussian"), (3, "flow")])
def test_saved_state_of_another_model_is_refused_until_reset(size, factor):
    td.AutoTree(walk)(3)
    reload_store()
    guide = td.AutoTree(walk, factor=factor)
    with pytest.raises(ValueError, match="from another model or factor"):
        guide(size)
    guide.reset()
    assert guide(size)["x"].shape == (size,)


def test_reset_sets_up_for_new_data_and_leaves_other_guides():
    other, guide = shaken(td.AutoTree(walk), 2), shaken(td.AutoTree(walk), 70)
    summary = other.median()
    guide.reset()
    assert not list(guide.parameters()) and list(pyro.get_param_store()) == ["AutoTree.hub_weights"]
    assert guide._loc_scale(1)[1].item() == pytest.approx(5, rel=1e-3)
    assert train(walk, guide, 2, 1).isfinite().all()
    assert_close(other.median(), summary, rtol=0, atol=0)


def regression(x, y=None, is_binary=False):
    weights = pyro.sample("weights", dist.Normal(torch.zeros(2), 3.0).to_event(1))
    with pyro.plate("rows", len(x)):
        mean = (x * weights).sum(-1)
        pyro.sample("y", dist.Bernoulli(logits=mean) if is_binary else dist.Normal(mean, 0.1), obs=y)


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("route", ["store", "state_dict", "pickle"])
def test_a_saved_guide_predicts_without_the_training_data(route, is_binary):
    x, new, truth = torch.randn(4000, 2), torch.randn(5, 2), torch.tensor([1.0, -2.0])
    y = torch.bernoulli((x @ truth).sigmoid()) if is_binary else x @ truth + 0.1 * torch.randn(4000)
    train(regression, guide := td.AutoTree(regression, setup_rounds=9), 1, x, y, is_binary)
    saved = {"store": pyro.get_param_store().get_state(), "state_dict": guide.state_dict(), "pickle": guide}[route]
    torch.save(saved, buffer := io.BytesIO())
    assert len(buffer.getvalue()) < 4 * len(y)
    saved, guide = reloaded(saved), td.AutoTree(regression)
    pyro.clear_param_store()
    if route == "store":
        pyro.get_param_store().set_state(saved)
    elif route == "state_dict":
        guide.load_state_dict(saved)
    else:
        guide = saved
    draws = Predictive(regression, guide=guide, num_samples=400)(new, None, is_binary)
    assert_close(draws["y"].mean(0), (new @ truth).sigmoid() if is_binary else new @ truth, atol=0.09, rtol=0)


def released_model(size):
    spread = pyro.sample("spread", dist.LogNormal(0.0, 0.3))
    walk(size, spread[..., None])


@pytest.mark.parametrize("route", ["store", "state_dict"])
@pytest.mark.parametrize("case", ["hubs", "tree", "flow", "parents", "parents_flow"])
def test_state_of_the_released_version_is_the_same_distribution(case, route, device):
    """The file holds what version 0.2.0 saved for `released_model`, with its log-densities at a few points."""
    tensors = load_file(Path(__file__).parents[1] / "data" / "guides-0.2.safetensors", device=str(device))
    prefix, points = f"{case}/{route}/", tensors[f"{case}/points"]
    saved = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    size, factor = points.shape[1] - 1, "flow" if "flow" in case else "gaussian"
    guide = td.AutoTree(released_model, factor=factor)
    if route == "store":
        saved["AutoTree.raw"].requires_grad_()
        pyro.get_param_store().set_state({"params": saved, "constraints": dict.fromkeys(saved, constraints.real)})
    else:
        guide.load_state_dict(saved)
    assert_close(guide.get_posterior(size).log_prob(points), tensors[f"{case}/log_prob"], atol=2e-3, rtol=0)
    before = copy.deepcopy(dict(guide.named_parameters()))
    assert train(released_model, guide, 3, size).isfinite().all()
    assert not any(torch.equal(before[name], leaf) for name, leaf in guide.named_parameters() if "weights" in name)
    trained = guide.get_posterior().log_prob(points)
    reload_store()
    assert_close(td.AutoTree(released_model, factor=factor).get_posterior(size).log_prob(points), trained)


def test_a_pickle_of_the_released_version_gives_the_upgrade_step():
    site = b"ctree_density.guide.potential\nSite\n(NNNNNNtR"
    state = b"(V_sites\n(" + site + b"lV_buffers\n(Vpacked\nNdd"
    with pytest.raises(ValueError, match=r"pickled by tree_density 0\.2.*state_dict"):
        pickle.loads(b"ctree_density.guide.auto_tree\nAutoTree\n)\x81" + state + b"b.")
