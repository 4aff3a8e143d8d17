"""Awkward numbers, gaps and evidence, through each way in which a table arrives."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tree_density as td
from tests.helpers import START

pytestmark = pytest.mark.filterwarnings("ignore::tree_density.TableNote")


@pytest.fixture(params=["pandas", "polars", "arrow", "csv", "parquet", "streamed csv", "streamed parquet"])
def through(request, tmp_path):
    """What to pass in place of a data frame; and `fit`, which does so."""
    form = request.param

    def through(data):
        if form.endswith(("csv", "parquet")):
            path = tmp_path / f"rows.{form.split()[-1]}"
            (data.to_csv if form.endswith("csv") else data.to_parquet)(path, index=False)
            return path
        return {"pandas": pd.DataFrame, "polars": pl.from_pandas, "arrow": pa.table}[form](data)

    # The other forms differ only in how the rows are read, which the quicker tree shows as well.
    usual = {"training": START, "stream": form.startswith("streamed"), "max_parents": "auto" if form == "pandas" else 1}
    through.fit = lambda data, **options: td.fit_table(through(data), **usual | options)
    return through


def drawn(table, count=2000, **given):
    return pa.table(table.sample(count, given, seed=0)).to_pandas()


def linked(rows=300):
    a, noise = np.random.default_rng(0).normal(size=(2, rows))
    return pd.DataFrame({"a": a, "b": a + 0.5 * noise})


def test_constants_lone_columns_and_exact_relations_are_kept(through):
    data = linked().eval("twice = 2 * a").assign(same=2.5, flag=0, lone=np.random.default_rng(1).normal(size=300))
    rows = drawn(table := through.fit(data))
    assert table.columns == list(data) and not {"same", "flag", "lone"} & set(np.ravel(table.edges))
    assert (rows.same == 2.5).all() and np.allclose(rows.twice, 2 * rows.a, atol=0.01)
    assert np.isfinite(table.score(through(data.assign(flag=1)))).all()


@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e8, 0), (1, 1e9)])
def test_units_change_only_the_jacobian(through, scale, shift):
    data = linked()
    plain, moved = (through.fit(rows).score(through(rows)) for rows in (data, data * scale + shift))
    assert moved.mean() + 2 * np.log(scale) == pytest.approx(plain.mean(), abs=0.01)


@pytest.mark.parametrize(("centre", "spread"), [(17 * 10**8, 1000), (17 * 10**17, 10**9)])
def test_the_spread_of_large_integers_survives(through, centre, spread):
    data = pd.DataFrame({"at": centre + (spread * linked().a).astype("int64"), "b": linked().b})
    assert (drawn(through.fit(data))["at"] - centre).std() == pytest.approx(spread, rel=0.15)


def test_wide_keys_are_numbers_only_on_request(through):
    data = linked().assign(a=np.random.default_rng(0).integers(2**62, 2**63, 300))
    assert list(through.fit(data).set_aside) == ["a"]
    table = through.fit(data, numeric=["a"])
    assert not table.set_aside and list(pa.table(table.impute(through(data)))["a"].to_numpy()) == list(data.a)


@pytest.mark.parametrize("shape", [(50, 1), (2, 3), (5, 12)])
def test_tiny_and_wide_tables_give_valid_models(through, shape):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=shape)).add_prefix("x")
    assert np.isfinite((table := through.fit(data)).score(through(drawn(table, 20)))).all()


def test_far_values_score_low_and_never_reverse_a_trend(through):
    data = linked()
    data.loc[0, "b"] = 1e6
    table = through.fit(data)
    assert table.score(through(data[1:])).mean() == pytest.approx(-np.log(np.pi * np.e), abs=0.15)
    assert -np.inf < table.score(through(pd.DataFrame({"a": [50.5], "b": [0.5]})))[0] < -12
    medians = [table.query("b", {"a": a})["quantiles"][0.5] for a in (0, 2, 4, 10, 50)]
    assert (np.diff(medians) > -0.05).all()


def test_many_peaks_keep_draws_and_means_in_range(through):
    random = np.random.default_rng(0)
    data = linked(600).assign(b=lambda rows: np.round(2 * rows.b).clip(-3, 3) + random.uniform(-0.1, 0.1, 600))
    table = through.fit(data)
    assert drawn(table).b.abs().max() < 5 and all(abs(table.query("b", {"a": a})["mean"]) < 4 for a in (-3, 0, 3))


def test_a_code_and_its_name_stay_paired(through):
    codes = np.random.default_rng(0).integers(300, size=2000)
    rows = drawn(through.fit(pd.DataFrame({"code": [f"c{n}" for n in codes], "label": [f"n{n}" for n in codes]})))
    assert (rows.code.str[1:] == rows.label.str[1:]).mean() > 0.98


def test_the_scale_of_weights_and_copies_of_rows_change_nothing(through):
    data = linked().assign(w=np.random.default_rng(1).uniform(500, 5000, 300))
    survey, shares = (through.fit(rows, weights="w") for rows in (data, data.assign(w=data.w / data.w.sum())))
    plain, copies = through.fit(linked()), through.fit(pd.concat([linked()] * 10, ignore_index=True))
    scores = [table.score(through(linked(1000))).mean() for table in (survey, shares, plain, copies)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3) and np.ptp(scores) < 0.05


def test_every_row_may_have_a_gap(through):
    data = linked().assign(c=linked().a ** 3).mask(np.arange(300)[:, None] % 3 == np.arange(3))
    assert (table := through.fit(data)).rows == 300
    assert table.score(through(data.mask(np.ones(data.shape, bool))[:2])).tolist() == pytest.approx([0, 0], abs=1e-4)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"b": np.nan}, {}, '"b" has only missing'),
        ({"b": [np.inf] + [0.5] * 299}, {}, '"b" holds .?inf'),
        ({"w": -1.5}, {"weights": "w"}, "not negative"),
        ({}, {"structure": [("a", "b"), ("b", "a")]}, "cycle"),
        ({}, {"structure": [("a", "c")]}, 'no column "c"'),
    ],
)
def test_bad_input_names_the_cause(through, change, options, message):
    with pytest.raises(ValueError, match=message):
        through.fit(linked().assign(**change), **options)


def test_no_rows_and_impossible_evidence_are_errors(through):
    with pytest.raises(ValueError, match="no rows"):
        through.fit(linked()[:0])
    table = through.fit(pd.DataFrame({"a": ["x", "y"] * 20, "b": ["p", "q"] * 20, "c": "z"}), smoothing=0)
    with pytest.raises(ValueError, match="probability"):
        table.sample(1, {"a": "x", "b": "q"})


def test_partitioned_parquet_is_read_whole(tmp_path):
    linked().assign(part=["p", "q"] * 150).to_parquet(path := tmp_path / "rows.parquet", partition_cols="part")
    for stream in False, True:
        assert td.fit_table(path, training=START, stream=stream).query("part") == pytest.approx({"p": 0.5, "q": 0.5})


def test_too_many_columns_are_refused_before_they_are_read(through, monkeypatch):
    monkeypatch.setattr("tree_density.table.reading.MAX_VARIABLES", 1)
    monkeypatch.setattr("tree_density.table.frames.as_pandas", None)
    monkeypatch.setattr("tree_density.table.frames.Frame.array", None)
    with pytest.raises(ValueError, match="has 2 columns, and the limit is 1"):
        through.fit(linked())


def test_streamed_codes_become_floats_at_a_late_missing_cell(tmp_path):
    data = pd.DataFrame({"a": ["x", "y", "y"] * 20_000 + [None, "z"], "b": ["p", "q"] * 30_001})
    data.to_parquet(path := tmp_path / "rows.parquet")
    shares = td.fit_table(path, stream=True, structure=[], smoothing=0).query("a")
    assert shares == pytest.approx(data.a.value_counts(normalize=True).to_dict(), abs=1e-4)


def test_the_estimator_takes_awkward_numbers():
    x = linked().eval("twice = 2 * a").assign(same=2.5, far=1e9 + linked(600).a[300:].to_numpy()).to_numpy(copy=True)
    x[::7, 1] = np.nan
    estimator = td.TreeDensityEstimator(factor="gaussian").fit(x)
    rows = estimator.sample(2000)
    assert np.isfinite(estimator.score_samples(x)).all() and (rows[:, 3] == 2.5).all()
    assert np.allclose(rows[:, 2], 2 * rows[:, 0], atol=0.01) and rows[:, 4].std() == pytest.approx(1, abs=0.15)
