import math

import pytest
import torch
from sklearn.metrics import mutual_info_score
from torch.testing import assert_close

import tree_density as td
from tests.helpers import BRIEF, chain, code_chain, gaussian_chain, mean_score, mixed_rows, undirected, with_gaps

NAN = math.nan


def test_information_uses_the_rows_that_hold_both_cells():
    x = with_gaps(torch.cat([code_chain(500, [3, 2, 4]), gaussian_chain(500, 2)], 1), 0.3)
    information = td.mutual_information(x, estimator="gaussian")
    for pair in [0, 1], [0, 2], [1, 2], [3, 4]:
        both = x[:, pair][~x[:, pair].isnan().any(1)].T.cpu()
        expected = -0.5 * math.log1p(-(both.corrcoef()[0, 1] ** 2)) if 3 in pair else mutual_info_score(*both.long())
        assert information[*pair].item() == pytest.approx(expected)


def test_binned_information_is_unmoved_by_cells_missing_at_random():
    x = mixed_rows(20_000)
    x[:, 2] = x[:, 2].cos()
    assert_close(td.mutual_information(with_gaps(x, 0.4)), td.mutual_information(x), atol=0.03, rtol=0.05)


@pytest.mark.parametrize("kind", ["codes", "gaussian", "flow"])
def test_a_chance_agreement_in_few_rows_makes_no_edge(kind):
    x = code_chain(2000, [2, 2, 2], copy=0.3).double() if kind == "codes" else gaussian_chain(2000, 3, 0.4)
    x[:1000, 0] = x[1006:, 2] = NAN
    x[1000:1006, 0] = x[1000:1006, 2] = torch.tensor([0, 1, 0, 1, 0, 1]) + (kind != "codes") * torch.randn(6)
    x[1000:1006, 2] += (kind != "codes") * 0.3 * torch.randn(6)
    structure = td.learn_structure(x, factor="flow" if kind == "flow" else "gaussian")
    assert undirected(structure) == {(0, 1), (1, 2)}


@pytest.mark.parametrize("edges", [chain(3), [(0, 1), (0, 2), (1, 2)]])
@pytest.mark.parametrize("kind", ["codes", "gaussian", "context"])
def test_em_reaches_a_maximum_of_the_marginal_likelihood(edges, kind):
    x = code_chain(3000, [3, 2, 4]).double() if kind == "codes" else gaussian_chain(3000, 3)
    context = x[:, :1] + torch.randn(3000, 1) if kind == "context" else None
    x, weights = with_gaps(x, 0.4), torch.randint(1, 4, (3000,))
    model = td.fit(x, structure=edges, factor="gaussian", smoothing=0, weights=weights, context=context)
    (model(context).log_prob(x) @ weights.double() / weights.sum()).backward()
    fitted = [tensor for name, tensor in model.named_parameters() if not name.endswith("log_scale.weight")]
    assert max(tensor.grad.abs().max() for tensor in fitted) < 1e-3


@pytest.mark.parametrize("factor", ["gaussian", "flow"])
def test_missingness_that_depends_on_another_column_leaves_no_bias(factor):
    x = gaussian_chain(4000, 2)
    x[x[:, 1] + torch.randn(4000) > 0.5, 0] = NAN
    assert x[:, 0].nanmean() < -0.25
    f = td.fit(x, factor=factor, structure=[(0, 1)], training=BRIEF)()
    assert f.mean[0].item() == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize("kind", ["codes", "gaussian", "curved", "mixed"])
def test_every_row_having_a_missing_cell_costs_little(kind):
    x = {"codes": code_chain(8000, [3] * 4).double(), "mixed": mixed_rows(8000)}.get(kind, gaussian_chain(8000, 4))
    if kind == "curved":
        x[:, 3] = x[:, 2].square() + 0.3 * torch.randn(8000)
    train, test = x[:4000], x[4000:]
    incomplete = train.scatter(1, torch.randint(4, (4000, 1)), NAN)
    options = {"factor": "gaussian"} if kind == "gaussian" else {"training": td.Training(max_steps=200)}
    from_complete, from_incomplete = (td.fit(rows, **options) for rows in (train, incomplete))
    gain = mean_score(from_complete, test) - mean_score(td.fit(train, structure=[], **options), test)
    assert undirected(from_incomplete.structure) == set(chain(4))
    assert mean_score(from_incomplete, test) > mean_score(from_complete, test) - (
        0.025 * gain if kind in ("curved", "mixed") else 0.005
    )


@pytest.mark.parametrize("factor", ["codes", "gaussian", "flow"])
@pytest.mark.parametrize("max_parents", [2, "auto"])
def test_networks_are_found_despite_missing_cells(factor, max_parents):
    x = torch.randn(3000, 3).double()
    x[:, 2] = x[:, 0] + x[:, 1] + 0.5 * x[:, 2]
    x, factor = ((x > 0).double(), "flow") if factor == "codes" else (x, factor)
    options = {"factor": factor, "max_parents": max_parents, "training": BRIEF}
    from_complete, from_incomplete = td.fit(x[:2000], **options), td.fit(with_gaps(x[:2000], 0.2), **options)
    assert from_incomplete.structure.max_parents == 2
    assert mean_score(from_incomplete, x[2000:]) > mean_score(from_complete, x[2000:]) - 0.015


@pytest.mark.parametrize("factor", ["gaussian", "flow"])
def test_constants_exact_relations_and_rare_columns_survive_missing_cells(factor):
    base = gaussian_chain(600, 3)
    x = torch.cat([base, 2 * base[:, :1], torch.full((600, 1), 3.7), torch.randn(600, 1)], 1)
    incomplete = with_gaps(x, 0.3)
    incomplete[3:, 5], incomplete[:3, 5] = NAN, x[:3, 5]
    f = td.fit(incomplete, factor=factor, training=BRIEF)()
    draws = f.sample((200,))
    assert_close(draws[:, 3], 2 * draws[:, 0], atol=1e-4, rtol=1e-4)
    assert (draws[:, 4] == x[0, 4]).all()
    assert f.log_prob(incomplete).isfinite().all()


def test_rounded_values_with_missing_cells_make_no_point_masses():
    x = (2 * gaussian_chain(6000, 2)).round() - 30
    model = td.fit(with_gaps(x[:3000], 0.3), training=td.Training(max_steps=100))
    assert mean_score(model, x[3000:]) == pytest.approx(mean_score(td.fit(x, factor="gaussian"), x[3000:]), abs=0.02)


def test_a_report_on_incomplete_rows_has_the_weight_of_complete_ones():
    x = torch.randn(3000, 3)
    x[:, 2] = x[:, 0] + x[:, 1] + 0.1 * x[:, 2]
    model = td.fit(x, max_parents=2, factor="gaussian")
    assert td.report(model, with_gaps(x, 0.3)).weight == pytest.approx(math.log(2.01 / 0.01) / 2, abs=0.05)


def test_missing_cells_pass_through_every_other_entry_point():
    x, context = with_gaps(mixed_rows(300), 0.2), torch.randn(300, 1)
    before = x.clone()
    model = td.fit(x, context=context, validation=(x[:50], context[:50]), training=BRIEF)
    assert model(context).log_prob(x).isfinite().all()
    assert td.fit(mixed_rows(300), validation=x, training=BRIEF)().log_prob(x).isfinite().all()
    assert td.report(td.fit(x, training=BRIEF), x).weight > 1.5
    low, high = td.trade_off(x, [0, 1], validation=x[:100], training=BRIEF)
    assert high.held_out > low.held_out + 0.8
    assert_close(x, before, equal_nan=True)
    assert_close(*(td.fit(x, training=BRIEF).state_dict() for _ in range(2)))


@pytest.mark.parametrize("max_parents", [1, "auto"])
def test_a_complete_column_keeps_its_marginal_when_it_hides_another(max_parents):
    count = 1 + torch.poisson(torch.full((2000,), 1.5))
    x = torch.stack([(30 - 2 * count + 3 * torch.randn(2000)).masked_fill(count == 1, NAN), count], 1)
    model = td.fit(x, max_parents=max_parents, discrete=[], domains={1: td.Domain(1, step=1)}, training=BRIEF)
    assert model.structure.edges == ((1, 0),)
    assert model().log_prob(torch.tensor([NAN, 1])).exp().item() == pytest.approx(
        float((count == 1).sum() / 2000), abs=0.02
    )


def test_a_rare_column_is_learned_from_all_its_rows_though_early_rounds_use_a_sample(monkeypatch):
    monkeypatch.setattr("tree_density.fitting.em._DRAFT_CELLS", 0)
    monkeypatch.setattr("tree_density.fitting.select._SMALL_CELLS", 0)
    x = gaussian_chain(20_000, 3)
    x[torch.rand(20_000) < 0.97, 1] = NAN
    model = td.fit(x, max_parents="auto", training=td.Training(max_steps=0))
    assert all(parent != 1 for parent, _ in model.structure.edges)
    shown = x[~x[:, 1].isnan()].double()
    design = torch.nn.functional.pad(shown[:, ::2], (0, 1), value=1.0)
    fitted = design @ torch.linalg.lstsq(design, shown[:, 1:2]).solution[:, 0]
    means = model().with_tolerance(0.01).condition(shown[:50].index_fill(1, torch.tensor(1), NAN)).mean[:, 1]
    assert (means - fitted[:50]).abs().mean() < 0.03
