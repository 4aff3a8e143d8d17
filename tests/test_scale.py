"""Streams, sparse matrices and several processes, against the same rows in one tensor."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import tree_density as td
from tests.helpers import BRIEF, chain, code_chain, gaussian_chain, mean_score, mixed_rows, undirected, with_gaps
from tree_density.data import sources, stream
from tree_density.data.reading import read_rows
from tree_density.data.supply import Supply
from tree_density.information import binned


@pytest.fixture
def small_memory(monkeypatch):
    monkeypatch.setattr(stream, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(stream, "RESIDENT_ROWS", 500)
    monkeypatch.setattr(sources, "BATCH_CELLS", 1000)


def mapped(x, folder):
    np.save(folder / "x.npy", x.numpy())
    return np.load(folder / "x.npy", mmap_mode="r")


SOURCES = {
    "memory map": mapped,
    "loader": lambda x, _: DataLoader(TensorDataset(x), batch_size=97, shuffle=True),
    "list": lambda x, _: list(x.split(1234)),
    "scipy": lambda x, _: scipy.sparse.coo_array(x.numpy()),
    "torch sparse": lambda x, _: x.to_sparse(),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("kind", ["codes", "gaussian", "missing"])
def test_closed_forms_see_every_row(small_memory, source, kind, tmp_path):
    x = (gaussian_chain(5000, 4) if kind == "gaussian" else code_chain(5000, [2, 3, 4, 2]).double()).cpu()
    x = with_gaps(x, 0.2).cpu() if kind == "missing" else x
    x[-1, 0] = 2  # a level that a sample would miss
    state = torch.get_rng_state()
    ours, expected = (td.fit(data, factor="gaussian") for data in (SOURCES[source](x, tmp_path), x))
    assert torch.equal(state, torch.get_rng_state())
    assert ours.structure == expected.structure
    assert_close(ours().log_prob(x), expected().log_prob(x), atol=0.02 if kind == "missing" else 1e-6, rtol=0)


@pytest.mark.parametrize("scale", [1, 0.37])
def test_batches_carry_weights_and_a_context(small_memory, scale):
    x, weights, context = (
        gaussian_chain(3000, 3),
        scale * torch.randint(4, (3000,)).double(),
        torch.randn(3000, 1).double(),
    )
    batches = zip(*(tensor.split(700) for tensor in (x + context, weights, context)), strict=True)
    options = {"factor": "gaussian", "structure": chain(3), "device": x.device}
    ours = td.fit([dict(zip(("x", "weights", "context"), batch, strict=True)) for batch in batches], **options)
    expected = td.fit(x + context, weights=weights, context=context, **options)
    assert_close(ours(context).log_prob(x), expected(context).log_prob(x))


@pytest.mark.parametrize("options", [{}, {"max_parents": "auto"}, {"components": 2}])
def test_a_sorted_stream_is_sampled_evenly(small_memory, options):
    x = mixed_rows(6000)
    model = td.fit(list(x[x[:, 1].argsort()].split(500)), training=BRIEF, device=x.device, **options)
    assert mean_score(model, x) > mean_score(td.fit(x, training=BRIEF), x) - 0.1


@pytest.mark.parametrize("weighted", [False, True])
def test_training_reads_each_row_of_a_sorted_stream_once_a_round(small_memory, weighted):
    x = torch.arange(3000.0)[:, None] + 0.5
    weights = 1.0 + (x[:, 0] > 1500) * weighted
    rows, _ = read_rows([{"x": a, "weights": b} for a, b in zip(x.split(700), weights.split(700), strict=True)])
    pools = [pool.values[:, 0] for pool in itertools.islice(Supply(rows).pools(rows.resident, 200), 18)]
    assert all(abs(pool.mean() - weights @ x / weights.sum()) < 200 for pool in pools)
    assert len(torch.cat(pools).unique()) >= (2400 if weighted else 3000)


@pytest.mark.parametrize("options", [{}, {"components": 2}, {"components": 2, "factor": "gaussian"}])
def test_a_stream_teaches_more_than_its_sample(monkeypatch, options):
    monkeypatch.setattr(stream, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(stream, "RESIDENT_ROWS", 200)
    x = torch.randn(6000, 2)
    x[:, 1] = (4 * x[:, 0]).sin() + 0.2 * x[:, 1] if "factor" not in options else x[:, 1] + 3 * x[:, 0].sign()
    options |= {"structure": [(0, 1)], "training": td.Training(max_steps=300)}
    sample = read_rows([x])[0].values
    assert mean_score(td.fit([x], **options), x) > mean_score(td.fit(sample, **options), x) + 0.01


def test_sparse_rows_can_be_scored():
    x = (torch.rand(300, 8) < 0.2).float()
    f = td.fit(x)()
    assert_close(f.log_prob(scipy.sparse.csr_array(x.cpu().numpy())), f.log_prob(x))


class Dwindling:
    rows = 4000

    def __iter__(self):
        self.rows -= 1
        return iter([torch.randn(self.rows, 2)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: iter([torch.zeros(2, 2)]), "only once"),
        (lambda: [torch.zeros(2, 2), torch.zeros(2, 3)], "batches differ"),
        (lambda: DataLoader(TensorDataset(torch.zeros(4, 2), torch.zeros(4))), "one matrix"),
        (lambda: [torch.zeros(900, 2), torch.full((9, 2), torch.inf)], "holds inf in row 900"),
        (Dwindling, "on a later one"),
    ],
)
def test_bad_sources_name_the_cause(small_memory, make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        td.fit(make(), factor="gaussian")


def test_wide_information_is_the_same_in_strips(monkeypatch):
    x = torch.cat([gaussian_chain(200, 600), code_chain(200, [3, 2])], 1)
    expected = td.mutual_information(x)
    monkeypatch.setattr(binned, "_STRIP_CELLS", 0)
    assert_close(td.mutual_information(x), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_streamed_file_keeps_levels_that_its_sample_lacks(suffix, tmp_path):
    random, rows = np.random.default_rng(0), 400_000
    data = pd.DataFrame({"kind": random.choice(["a", "b"], rows), "size": random.normal(size=rows).round(2)})
    data["size"] += data.kind == "a"
    data.loc[rows - 8 :, "kind"] = list("cdefghij")
    getattr(data, f"to_{suffix}")(path := tmp_path / f"data.{suffix}", index=False)
    model = td.fit_table(
        path,
        stream=True,
        structure=[("kind", "size")],
        factor="gaussian",
        domains=td.Domain(),
        reading=td.Reading(separator=","),
    )
    assert model.query("kind") == pytest.approx(data.kind.value_counts(normalize=True).to_dict(), abs=3e-5)
    assert model.query("size", {"kind": "a"})["mean"] == pytest.approx(data["size"][data.kind == "a"].mean(), abs=1e-3)


WORKER = """
import os, sys, torch, tree_density as td
from tree_density.data import stream
folder, rank = sys.argv[1], int(sys.argv[2])
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
stream.RESIDENT_BYTES, stream.RESIDENT_ROWS = 0, 2000
for name, (x, cut, options) in torch.load(f"{folder}/cases", weights_only=False).items():
    td.fit(x.tensor_split([cut])[rank], distributed=True, **options).save(f"{folder}/{name}{rank}")
try:
    td.fit(torch.zeros(9, 2) if rank else torch.zeros(9), distributed=True)
except ValueError as error:
    print(error, flush=True)
class Dying:
    passes = 0
    def __iter__(self):
        self.passes += 1
        if rank and self.passes == 2:
            os._exit(9)
        yield torch.randn(99, 2)
td.fit(Dying(), distributed=True, factor="gaussian")
"""


def test_two_processes_equal_one_and_fail_together(tmp_path):
    closed, trained = {"factor": "gaussian"}, {"training": td.Training(max_steps=100)}
    curved = gaussian_chain(3000, 3)
    curved[:, 2] = curved[:, 1].square() + 0.3 * torch.randn(3000)
    cases = {
        "codes": (code_chain(5000, [2, 3, 4, 2]), 300, {}),
        "gaussian": (gaussian_chain(5000, 4), 4999, closed),
        "empty": (gaussian_chain(500, 4), 0, closed | {"max_parents": 2}),
        "missing": (with_gaps(gaussian_chain(1500, 4), 0.2), 400, closed),
        "mixed": (mixed_rows(5000)[:, :3], 1000, closed | {"structure": chain(3)}),
        "flow": (curved[curved[:, 0].argsort()], 1000, trained),
        "flow mixture": (curved, 0, trained | {"components": 2, "structure": chain(3)}),
        "mixture": (code_chain(1500, [2, 3, 2]), 500, {"components": 2, "structure": chain(3)}),
        "logistic": (code_chain(3000, [2] * 4), 900, trained | {"discrete_factor": "logistic"}),
    }
    cases = {name: (x.cpu(), *rest) for name, (x, *rest) in cases.items()}
    torch.save(cases, tmp_path / "cases")
    options = {"cwd": Path(__file__).parents[1], "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", WORKER, tmp_path, str(rank)], **options) for rank in (0, 1)]
    try:
        outputs = [rank.communicate(timeout=120) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1, 9], outputs
    assert "rank 0 failed: x must be 2-d" in outputs[1][0]
    for name, (x, _, options) in cases.items():
        first, second, alone = td.load(tmp_path / f"{name}0"), td.load(tmp_path / f"{name}1"), td.fit(x, **options)
        assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
        assert undirected(first.structure) == undirected(alone.structure)
        if "training" in options:
            assert mean_score(first, x) == pytest.approx(mean_score(alone, x), abs=0.05)
        else:
            assert_close(first().log_prob(x), alone().log_prob(x), atol=1e-5, rtol=0)
