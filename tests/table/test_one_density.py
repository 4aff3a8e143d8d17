"""Scores, draws, queries and imputations come from one normalised distribution."""

import numpy as np
import pandas as pd
import pytest

import tree_density as td
from tests.helpers import BRIEF, START
from tree_density.table import streaming

COLUMNS = [
    lambda rng, z: rng.poisson(np.exp(1.5 + z / 2)),
    lambda rng, z: (1 / (1 + np.exp(-3 * z))).round(2),
    lambda rng, z: (20 + 4 * z).round() * 0.25 * (rng.random(len(z)) < 0.6),
    lambda rng, z: (3 * z).round().clip(-9, 3).astype("float32") * np.float32(0.1),
    lambda rng, z: 10**9 + 7 + 5 * (3 * z).round().astype(int),
]


@pytest.mark.parametrize("seed", range(len(COLUMNS)))
def test_scores_sum_to_one_and_match_the_draws(seed):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=rng.integers(40, 400))
    data = pd.DataFrame({"x": COLUMNS[seed](rng, z), "kind": np.where(z + rng.normal(size=len(z)) > 0, "a", "b")})
    factor, edge = ["flow", "neural", "gaussian"][seed % 3], rng.permutation(["x", "kind"]).tolist()
    table = td.fit_table(data, factor=factor, structure=[edge], training=BRIEF)
    domain = table.domains["x"]
    points = domain.anchor + domain.step * (np.arange(-500, 500) + round((data.x[0] - domain.anchor) / domain.step))
    cells = pd.MultiIndex.from_product([points.round(2), ["a", "b"]], names=["x", "kind"])
    masses = np.exp(table.score(cells.to_frame(index=False))) * domain.step
    assert masses.sum() == pytest.approx(1, abs=1e-3)
    drawn = table.sample(40_000, seed=0).astype({"x": float}).round(2)
    assert np.abs(drawn.value_counts(normalize=True).reindex(cells, fill_value=0) - masses).sum() < 0.07


@pytest.fixture(scope="module")
def claims():
    rng = np.random.default_rng(0)
    count = rng.poisson(6, 600) * (rng.random(600) < 0.3)
    data = pd.DataFrame({"claims": count, "cost": count + 0.2 * rng.normal(size=600)})
    return td.fit_table(data, max_parents=1, training=BRIEF)


def test_a_missing_cell_is_summed_out(claims):
    for cost in 0.0, 0.4, 3.5:
        scores = claims.score(pd.DataFrame({"claims": [np.nan, *range(60)], "cost": cost}))
        assert scores[0] == pytest.approx(np.logaddexp.reduce(scores[1:]), abs=0.02)


def test_giving_a_point_mass_is_filtering(claims):
    filtered, given = claims.sample(20_000, seed=0).query("claims == 0"), claims.sample(10_000, {"claims": 0}, seed=1)
    assert given.cost.quantile([0.1, 0.5, 0.9]).tolist() == pytest.approx(
        filtered.cost.quantile([0.1, 0.5, 0.9]).tolist(), abs=0.02
    )


def test_impute_gives_the_mean_that_query_gives(table, people):
    blank = people.head(1).assign(**dict.fromkeys(people.columns.drop("group"), np.nan))
    given = {"group": blank.group[0]}
    mean = table.query("spend", given)["mean"]
    assert table.impute(blank).spend[0] == pytest.approx(mean, rel=0.03)
    assert table.sample(10_000, given, seed=0).spend.mean() == pytest.approx(mean, rel=0.15)


def test_a_trend_goes_on_past_the_data():
    year = np.repeat(np.arange(1990, 2010), 12)
    data = pd.DataFrame({"year": year, "rent": (5 * year + np.random.default_rng(0).normal(0, 1, 240)).round(1)})
    table = td.fit_table(data, structure=[("year", "rent")], training=START)
    for later in 2009, 2020:
        assert table.query("rent", {"year": later})["mean"] == pytest.approx(5 * later, abs=3)


@pytest.mark.parametrize("factor", ["flow", "neural", "gaussian"])
def test_a_short_duration_between_distant_times(factor):
    rng = np.random.default_rng(0)
    start = pd.Timestamp("2010-01-01") + pd.to_timedelta(rng.integers(4 * 10**8, size=500), "s")
    data = pd.DataFrame({"start": start, "end": start + pd.to_timedelta(rng.normal(60, 4, 500).round(), "s")})
    drawn = td.fit_table(data, factor=factor, training=START).sample(2000, seed=0)
    seconds = (drawn.end - drawn.start).dt.total_seconds()
    assert (seconds.mean(), seconds.std()) == pytest.approx((60, 4), abs=0.7)


def test_repeated_rows_are_not_copied():
    data = pd.DataFrame(np.tile(np.random.default_rng(0).normal(size=(50, 2)), (12, 1)))
    assert not td.fit_table(data, training=START).sample(500, seed=0)[0].isin(data[0]).any()


def test_a_few_irregular_values_are_point_masses():
    doses = [0.5, 1, 2, 5, 10, 20, 50, 100]
    data = pd.DataFrame({"dose": doses * 40, "effect": np.random.default_rng(0).normal(size=320)})
    assert td.fit_table(data, training=START).sample(500, seed=0).dose.isin(doses).mean() > 0.98


def test_no_new_row_is_impossible(table, people):
    strange = people.head(3).astype({"visits": float})
    strange = strange.assign(spend=[-4, 0.005, 1e9], share=[-1, 7, 1e-9], visits=[-3, 0.5, 1e4], joined="1950-01-01")
    assert np.isfinite(table.score(strange)).all()


def test_declared_domains_are_in_the_units_of_their_columns():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"level": 5000 + rng.random(99), "stars": rng.integers(1, 4, 99), "age": rng.poisson(9, 99)})
    domains = {"level": td.Domain(5000, 5001), "stars": td.Domain(1, 5, step=1), "age": td.Domain(0, 120)}
    table = td.fit_table(data, domains=domains, training=START)
    assert table.domains == domains | {"age": td.Domain(0, 120, step=1, origin=0)}
    drawn = table.sample(2000, seed=0)
    assert drawn.dtypes.equals(data.dtypes)
    assert drawn.level.between(5000, 5001).all()
    assert table.score(data.head(2).assign(stars=[5, 6])).tolist() == [pytest.approx(0, abs=200), -np.inf]
    assert "1 to 3" in repr(table)
    assert "from 1 to 5, whole" in repr(table)
    with pytest.raises(ValueError, match='column "stars" cannot be 6, which is outside its domain: from 1 to 5'):
        table.sample(1, {"stars": 6})
    assert td.fit_table(data, domains=td.Domain(0), training=START).domains["level"] == td.Domain(0)


@pytest.mark.parametrize(
    ("domains", "message"),
    [
        ({"x": td.Domain(0, 2)}, 'column "x" holds 2.5 in row 1, which is outside its domain: from 0 to 2'),
        ({"x": td.Domain(3, 2)}, 'column "x" has no room'),
        ({"x": (0, 9)}, 'column "x" must be a td.Domain'),
        ({"y": td.Domain(0)}, 'domains names "y"'),
        ({"flag": td.Domain(0)}, 'column "flag" must hold numbers'),
        ([td.Domain(0)], "map column names"),
    ],
)
def test_bad_domains_name_the_column(domains, message):
    with pytest.raises((ValueError, TypeError), match=message):
        td.fit_table(pd.DataFrame({"x": [1.5, 2.5], "flag": [True, False]}), domains=domains)


def test_a_streamed_file_widens_the_domain_of_its_sample(tmp_path, monkeypatch):
    pd.DataFrame({"x": [*range(10, 30)] * 20 + [3, 41]}).to_parquet(path := tmp_path / "data.parquet")
    pd.read_parquet(path).head(400).to_parquet(tmp_path / "head.parquet")
    head = streaming.Frame.of(tmp_path / "head.parquet", td.Reading())
    monkeypatch.setattr("tree_density.table.fit.sampled", lambda _: head)
    assert td.fit_table(path, stream=True, training=START).domains["x"] == td.Domain(3, 41, 1, is_inferred=True)
    with pytest.raises(ValueError, match='column "x" holds 41 in row 401'):
        td.fit_table(path, stream=True, domains=td.Domain(0, 40))
