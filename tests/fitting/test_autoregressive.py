"""The richest candidate of `max_parents="auto"`, and the tails of trained flows."""

import math

import pytest
import torch

import tree_density as td
from tests.helpers import BRIEF, gaussian_chain, mean_score, shaken
from tree_density.fitting import select


def test_a_link_that_no_pair_shows_is_found(tmp_path):
    x = torch.randn(3000, 4)
    x[:, 3] = x[:, :3].prod(1).sign() * x[:, 3].abs()  # any three columns are independent
    train, test = x.chunk(2)
    model = td.fit(train, max_parents="auto")
    independent = -2 * math.log(2 * math.pi * math.e)
    assert independent + 0.2 < mean_score(model, test) < independent + math.log(2) + 0.1
    model.save(tmp_path / "model")
    assert mean_score(td.load(tmp_path / "model"), test) == mean_score(model, test)


def test_a_sparse_truth_keeps_a_sparse_structure():
    assert len(td.learn_structure(gaussian_chain(600, 6), max_parents="auto", training=BRIEF).edges) < 8


def test_wide_rows_get_the_parents_that_matter(monkeypatch):
    monkeypatch.setattr(select, "_VAST_CELLS", 0)
    x, test = gaussian_chain(4000, 60).chunk(2)
    model = td.fit(x, max_parents="auto", training=td.Training(max_steps=0))
    truth = -30 * math.log(2 * math.pi * math.e) - 59 / 2 * math.log(1 - 0.8**2)
    assert len(model.structure.edges) < 90 and mean_score(model, test) == pytest.approx(truth, abs=0.5)


def test_no_network_can_make_a_flow_draw_far_beyond_the_data():
    model = td.fit(x := torch.randn(2000, 2).cumsum(1), training=td.Training(max_steps=0))
    with torch.no_grad():
        for name, parameter in shaken(model, 0.01).named_parameters():
            if name.endswith("last.bias"):
                parameter[:, -1] = 8  # the log-scale of the rarest component
    assert model().sample((100_000,)).abs().max() < 4 * x.abs().max()


def test_the_report_of_a_flow_has_the_true_weights():
    x = gaussian_chain(3000, 3)
    report = td.report(td.fit(x, training=BRIEF), x)
    assert [edge.weight for edge in report.edges] == pytest.approx([-math.log(1 - 0.8**2) / 2] * 2, abs=0.05)
