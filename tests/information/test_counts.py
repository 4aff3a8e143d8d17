import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mutual_info_score
from torch.testing import assert_close

import tree_density as td
from tests.helpers import code_chain
from tree_density.information import gram


@given(st.lists(st.integers(2, 7), min_size=2, max_size=6), st.integers(1, 300))
def test_information_equals_scikit_learn(levels, rows):
    x = code_chain(rows, levels)
    information = td.mutual_information(x.double(), discrete=range(len(levels)))
    assert torch.equal(information, information.T)
    assert not information.diagonal().any()
    for i, j in itertools.combinations(range(len(levels)), 2):
        assert information[i, j].item() == pytest.approx(mutual_info_score(*x.T[[i, j]].cpu()), abs=1e-12)


@pytest.mark.parametrize("levels", [[2] * 700, [3] * 300, [2, 5, 3, 40] * 20])
def test_information_across_blocks(levels):
    x = code_chain(500, levels)
    information = td.mutual_information(x)
    for i, j in torch.randperm(len(levels))[:80].view(-1, 2).tolist():
        assert information[i, j].item() == pytest.approx(mutual_info_score(*x.T[[i, j]].cpu()), abs=1e-6)


@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize("precision", ["highest", "medium"])
@pytest.mark.parametrize(("rows", "width", "share"), [(1, 1, 1), (9000, 101, 1), (4500, 290, 0.5), (5000, 130, 0.01)])
def test_every_route_counts_exactly(monkeypatch, device, integer, precision, rows, width, share):
    monkeypatch.setattr(gram, "has_int8_products", lambda _: integer)
    x = torch.rand(rows, width) < share
    x[1:800:2, 0] = True  # a burst that a guess from every eighth row cannot see
    torch.set_float32_matmul_precision(precision)
    try:
        counter = gram.Counter(width, rows, device)
        for chunk in x.split(counter.chunk_rows):
            counter.add(chunk)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(counter.counts.triu().double(), (x.double().T @ x.double()).triu())


def test_counts_stay_exact_past_float32():
    rows = 20_000_001
    x = torch.ones(rows, 2, dtype=torch.uint8)
    x[:3] = 0
    model = td.fit(x, smoothing=0)
    assert model().log_prob(x[0]).item() == pytest.approx(math.log(3 / rows), rel=1e-6)


@pytest.mark.parametrize("estimator", ["binned", "gaussian"])
def test_whole_weights_are_repeats(estimator):
    x = torch.cat([code_chain(200, [3, 2, 4]).double(), torch.randn(200, 2).double().cumsum(1)], 1)
    x[:, 3] += x[:, 0]
    weights = torch.randint(4, (200,))
    weighted = td.mutual_information(x, weights=weights, estimator=estimator)
    assert_close(weighted, td.mutual_information(x.repeat_interleave(weights, 0), estimator=estimator))


@pytest.mark.parametrize("dense_rows", [0, 30])
def test_sparse_rows_are_counted_exactly(dense_rows, device):
    x = (torch.rand(5000, 1100) < 0.003).byte()
    x[len(x) - dense_rows :] = 1
    counter = gram.Counter(1100, len(x), device)
    for chunk in x.split(counter.chunk_rows):
        counter.add(chunk)
    assert torch.equal(counter.counts.triu(), (x.T.float() @ x.float()).int().triu())
