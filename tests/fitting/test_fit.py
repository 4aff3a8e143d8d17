import networkx as nx
import numpy as np
import pytest
import torch
from torch.distributions import MultivariateNormal, Normal
from torch.testing import assert_close

import tree_density as td
from tests.helpers import BRIEF, all_rows, chain, code_chain, gaussian_chain, mean_score, mixed_rows, undirected


@pytest.mark.parametrize("given_structure", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_table_tree_has_the_empirical_edge_marginals(given_structure, weighted):
    levels = [3, 2, 11, 4]
    x, weights = code_chain(3000, levels), torch.randint(1, 4, (3000,)) if weighted else None
    model = td.fit(x, smoothing=0, weights=weights, penalty="none", structure=chain(4) if given_structure else None)
    joint = model().log_prob(all_rows(levels)).exp().view(levels)
    empirical = torch.zeros(levels).index_put_(tuple(x.T), weights.float() if weighted else torch.ones(()), True)
    assert undirected(model.structure) == set(chain(4))
    for edge in model.structure.edges:
        others = [axis for axis in range(4) if axis not in edge]
        assert_close(joint.sum(others), empirical.sum(others) / empirical.sum())


def test_smoothing_is_a_pseudo_count_for_each_cell():
    model = td.fit(torch.tensor([[0, 0], [0, 0], [0, 1], [1, 1]]), structure=[(0, 1)], smoothing=1)
    assert model().log_prob(torch.tensor([1, 0])).exp().item() == pytest.approx(2 / 6 * 1 / 3)


def test_gaussian_fit_on_the_complete_graph_is_the_sample_gaussian():
    x = gaussian_chain(500, 4) * 3 + 7
    model = td.fit(x, factor="gaussian", structure=nx.DiGraph([(i, j) for j in range(4) for i in range(j)]))
    assert_close(model().log_prob(x), MultivariateNormal(x.mean(0), x.T.cov(correction=0)).log_prob(x))


def test_gaussian_child_gets_a_mean_and_scale_for_each_level():
    kind = torch.randint(12, (3000,))
    value = kind + (1 + kind) * torch.randn(3000).double()
    x = torch.stack([kind, value], 1)
    model = td.fit(x, factor="gaussian", structure=[(0, 1)], smoothing=0)
    level = value[kind == 5]
    expected = Normal(level.mean(), level.std(correction=0)).log_prob(level) + np.log(len(level) / 3000)
    assert_close(model().log_prob(x[kind == 5]), expected)


def test_penalties_charge_their_degrees_of_freedom():
    # A 2 x 2 table whose information is 2 nats in total: more than AIC's 1, less than BIC's 3.
    x, weights = all_rows([2, 2]), torch.tensor([110, 90, 90, 110])
    assert [len(td.learn_structure(x, weights=weights, penalty=name).edges) for name in ("aic", "bic")] == [1, 0]
    assert [len(td.learn_structure(x, penalty=name).edges) for name in ("none", "aic")] == [1, 0]


@pytest.mark.parametrize("factor", ["gaussian", "neural", "flow"])
def test_mixed_chain_is_found(factor):
    train, test = mixed_rows(3000).chunk(2)
    model = td.fit(train, factor=factor, training=BRIEF)
    assert model.structure == td.learn_structure(train, factor=factor)
    assert undirected(model.structure) == set(chain(4))
    assert mean_score(model, test) > (-4.28 if factor == "flow" else -4.21)  # the truth is -4.18


@pytest.mark.parametrize("cause", [0, 1])
def test_root_is_chosen_by_score(cause):
    x = torch.randn(4000, 2)
    x[:, 1 - cause] = x[:, cause] ** 2 + 0.3 * x[:, 1 - cause]
    model = td.fit(x[:2000], factor="neural")
    assert model.structure.edges == ((cause, 1 - cause),)
    assert mean_score(model, x[2000:]) == pytest.approx(-1.634, abs=0.06)


@pytest.mark.parametrize("factor", ["neural", "flow"])
def test_structure_is_learned_given_a_nonlinear_context(factor):
    context, noise = torch.randn(3000, 1), torch.randn(3000, 4)
    noise[:, 3] = noise[:, 2] + noise[:, 3]
    codes = torch.rand(3000, 2) < (2 * context).sigmoid()
    x = torch.cat([context**2 + noise * (0.3 + context.abs() / 2), codes], 1)
    assert undirected(td.learn_structure(x, factor=factor, context=context, penalty="bic")) == {(2, 3)}


def test_links_that_flip_with_the_class_are_found():
    label, x = torch.randint(2, (2000, 1)), torch.randint(2, (2000, 3))
    x[:, 2] = x[:, 0] ^ label[:, 0]
    x[:, 1] *= label[:, 0]
    model = td.fit(x, context=label, penalty="bic")
    assert undirected(model.structure) == {(0, 2)}
    assert mean_score(model, x, label) == pytest.approx(-1.5 * np.log(2), abs=0.015)


def test_whole_weights_equal_repeats_and_others_are_relative():
    x, weights = mixed_rows(300)[:, :3], torch.randint(4, (300,))

    def scores(x, weights=None):
        return td.fit(x, factor="gaussian", weights=weights, structure=chain(3))().log_prob(x[:1] * 0 + 1)

    assert_close(scores(x, weights), scores(x.repeat_interleave(weights, 0)))
    relative = torch.rand(300).double()
    assert_close(scores(x, relative / relative.sum()), scores(x, relative * 37.1))


def test_training_follows_the_weights():
    x = torch.randn(6000, 1) * 2
    model = td.fit(x, weights=(Normal(1, 0.5).log_prob(x) - Normal(0, 2).log_prob(x)).exp()[:, 0])
    draws = model().sample((20_000,))
    assert (draws.mean().item(), draws.std().item()) == pytest.approx((1, 0.5), abs=0.025)


def test_kinds_are_inferred_or_declared():
    x = torch.tensor([[0, 0.5, 21, 1, -1], [3, 1.5, 21, 2, 0], [3, 1.0, 0, 0, 0]])
    assert td.fit(x).discrete == {0: 4}
    assert td.fit(x, discrete=[2, 3]).discrete == {2: 22, 3: 3}
    assert td.fit(x, discrete={3: 7}).discrete == {3: 7}
    assert td.fit(x.long(), discrete=[]).discrete == {}
    assert td.fit(x > 100).discrete == dict.fromkeys(range(5), 2)


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        lambda x: x[::-1],
        lambda x: x.astype(">u2"),
        lambda x: np.broadcast_to(x, x.shape),
    ],
)
def test_any_array_gives_the_same_model(convert):
    x = code_chain(1500, [2, 3, 4]).cpu()
    assert_close(td.fit(convert(x.numpy()))().log_prob(x), td.fit(x)().log_prob(x))


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_fit_repeats_and_leaves_everything_as_it_was(mode):
    x = mixed_rows(400).float()
    x[:, 2] = x[:, 1] ** 2 + x[:, 2]
    first = td.fit(x, training=BRIEF, seed=3)
    torch.manual_seed(99)
    state, before = torch.get_rng_state(), x.clone()
    with mode():
        second = td.fit(x, training=BRIEF, seed=3)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(x, before)
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert second().log_prob(x).requires_grad


@pytest.mark.parametrize("factor", ["gaussian", "neural", "flow"])
def test_no_tensor_is_made_without_a_device(factor, tmp_path):
    mixed, codes, weights = mixed_rows(300).cpu(), code_chain(300, [2] * 120).cpu(), torch.rand(300).cpu()
    jobs = [(mixed.round(decimals=1), {}), (codes, {}), (mixed[:, 1:3], {"weights": weights})]
    with torch.device("meta"):
        for x, options in [*jobs, (mixed[:, [0, 1, 3]], {"context": mixed[:, 2:3]})]:
            td.fit(x, factor=factor, training=BRIEF, **options).save(tmp_path / "model")
            f = td.load(tmp_path / "model")(options.get("context"))
            assert f.log_prob(f((3,))).isfinite().all()
            assert td.report(td.fit(x[:, :5], factor=factor, max_parents="auto", training=BRIEF)).weight > 0
            assert len(td.chow_liu(td.mutual_information(x)).edges) == x.shape[1] - 1
