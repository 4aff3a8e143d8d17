"""Ranges, sets and surprises, against counts of a table's own draws and sums of its own scores."""

import datetime
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner

import tree_density as td
from tree_density.cli import main

UNTRAINED = td.Training(max_steps=0)


@pytest.fixture(scope="module")
def data():
    rng, rows = np.random.default_rng(0), 600
    region, age = rng.choice(["N", "S", "E, far"], rows), rng.integers(18, 90, rows)
    mood = (age - 54) / 20 + (region == "N") + rng.normal(size=rows)
    return pd.DataFrame(
        {
            "region": region,
            "age": age,
            "rating": np.digitize(mood, [-1, 0, 1]) * 2 + 1,
            "size": pd.Categorical(np.where(age + rng.normal(0, 20, rows) > 50, "L", "S"), ["S", "M", "L"], True),
            "spend": rng.lognormal(mood / 3) * (rng.random(rows) < 0.6),
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(10 * 86400, size=rows), "s"),
            "land": "Peru",
        }
    )


@pytest.fixture(scope="module", params=[1, 3], ids=["tree", "network"])
def table(data, request):
    return td.fit_table(data, max_parents=request.param, training=UNTRAINED)


@pytest.fixture(scope="module")
def rows(table):
    return table.sample(100_000, seed=0)


CASES = [
    ({"age": slice(60, None)}, "age >= 60"),
    ({"age": slice(29.5, 40), "region": ["N", "S"]}, "30 <= age <= 40 and region in ['N', 'S']"),
    ({"age": (20, 21, 500), "land": ["Peru"]}, "age in [20, 21]"),
    ({"rating": slice(2, 5), "size": slice("M", None)}, "2 <= rating <= 5 and size == 'L'"),
    ({"spend": 0, "rating": 7}, "spend == 0 and rating == 7"),
    ({"spend": slice(0, 1), "age": 50}, "spend <= 1 and age == 50"),
    ({"seen": slice("2024-01-02", datetime.date(2024, 1, 3))}, "'2024-01-02' <= seen < '2024-01-04'"),
]


@pytest.mark.parametrize(("conditions", "text"), CASES)
def test_conditions_agree_with_filtering(table, rows, conditions, text):
    kept = rows.query(text)
    error = 0.02 + 3 / len(kept) ** 0.5
    assert table.probability(conditions) == pytest.approx(len(kept) / len(rows), rel=error)
    assert len((drawn := table.sample(1000, conditions, seed=1)).query(text)) == 1000
    assert (drawn.region == "N").mean() == pytest.approx((kept.region == "N").mean(), abs=error)
    answer = table.query("age", conditions)
    assert answer["mean"] == pytest.approx(kept.age.mean(), abs=1e-3 + error * kept.age.std())


def test_a_conditional_probability_is_a_ratio(table, rows):
    kept = rows.query("region == 'N' and age >= 50")
    given = {"region": "N", "age": slice(50, None)}
    expected = (kept.age.le(70) & kept.rating.ge(5)).mean()
    assert table.probability({"age": slice(70), "rating": [5, 7]}, given) == pytest.approx(expected, abs=0.02)
    assert table.probability({"region": "S"}, given) == table.probability({"rating": slice(8, 9)}) == 0
    assert table.probability({}, given) == 1


def test_ordered_levels_have_a_mean(table, rows):
    rating = table.query("rating")
    assert list(rating) == [1, 3, 5, 7]
    assert (rating["mean"], rating["std"]) == pytest.approx((rows.rating.mean(), rows.rating.std()), abs=0.05)
    assert rating["quantiles"][0.95] == 7
    assert table.query("size")["mean"] == pytest.approx(rows["size"].cat.codes.mean(), abs=0.03)
    with pytest.raises(KeyError):
        table.query("region")["mean"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"age": slice(60, 50)}, '"age" is given an empty range: at least 60 and at most 50'),
        ({"age": slice(30.2, 30.8)}, 'probability zero: column "age" is never at least 30.2'),
        ({"age": slice(20, 60, 2)}, "a slice with a step"),
        ({"age": slice("old", None)}, "\"age\" is a count, so it cannot be 'old'"),
        ({"age": [10**30]}, 'column "age"'),
        ({"region": []}, '"region" is given an empty set'),
        ({"region": ["N", "W"]}, "\"region\" has no level 'W'; its levels are"),
        ({"region": ["N", None]}, "a missing cell"),
        ({"region": [["N"]]}, '"region" has no level'),
        ({"region": slice("N", "S")}, "have no order"),
        ({"size": slice("XL", None)}, "cannot end at 'XL'"),
        ({"rating": slice(8, None)}, 'probability zero: column "rating" is never at least 8'),
        ({"spend": [1.5, 2]}, "never exactly 1.5; give a range"),
        ({"spend": slice(None, -1)}, 'probability zero: column "spend"'),
        ({"seen": slice(3, 4)}, '"seen" is a date'),
    ],
)
def test_bad_conditions_name_the_cause(table, given, message):
    with pytest.raises(ValueError, match=message) as caught:
        table.sample(1, given)
    assert not isinstance(caught.value, pa.ArrowException)


def test_ranges_respect_rules():
    values = np.sort(np.random.default_rng(0).integers(60, size=(400, 2)))
    table = td.fit_table(pd.DataFrame(values, columns=["a", "b"]), rules=["a <= b"], training=UNTRAINED)
    rows, event = table.sample(50_000, seed=0), {"a": slice(20, None), "b": slice(35)}
    assert table.probability(event) == pytest.approx(((rows.a >= 20) & (rows.b <= 35)).mean(), rel=0.07)
    assert table.sample(500, event, seed=0).eval("20 <= a <= b <= 35").all()
    clash = {"a": slice(40, None), "b": slice(30)}
    assert table.probability(clash) == 0
    with pytest.raises(ValueError, match=r'probability zero.*"[ab]"'):
        table.sample(1, clash)


def test_surprise_is_the_tail_of_a_cells_scores(table, data):
    row = data.head(1).assign(age=25, rating=7).set_axis(["first"])
    found = table.surprise(row.assign(spend=np.nan, note="not modelled"))
    assert list(found.index) == ["first"]
    assert list(found.columns[found.isna().all()]) == ["spend", "note"]
    for name, values in ("rating", np.array([1, 3, 5, 7])), ("age", np.arange(120)):
        masses = np.exp(table.score(row.iloc[[0] * len(values)].assign(spend=np.nan, **{name: values})))
        tail = masses[masses <= masses[values == row[name].item()]].sum() / masses.sum()
        assert found[name].item() == pytest.approx(-np.log(tail), abs=0.15)
    assert table.surprise(pa.Table.from_pandas(row.assign(region="W")))["region"][0].as_py() > 10


def test_only_a_missed_tolerance_warns(data):
    table = td.fit_table(data[["age", "rating", "spend"]], max_parents=2, penalty="none", training=UNTRAINED)
    event = {"age": slice(40, 60), "spend": slice(1, 2), "rating": [3, 5]}
    with warnings.catch_warnings(action="error"):
        table.probability(event)
    assert 0 < table.error <= table.tolerance
    table.tolerance = 1e-9
    with pytest.warns(td.TableNote, match="missed the tolerance of 1e-09"):
        table.probability(event)


def test_the_command_takes_bounds_and_sets(table, rows, data, tmp_path):
    def run(command, *arguments):
        return CliRunner().invoke(main, [command, str(tmp_path / "model"), *map(str, arguments)])

    table.save(tmp_path / "model")
    for words, text in (
        (["age>30", "age < 33", "region=N,S"], "30 < age < 33 and region in ['N', 'S']"),
        (["spend>0", "rating<7", "region=E, far"], "spend > 0 and rating < 7 and region == 'E, far'"),
        (["seen>2024-01-08", 'region="E, far",N'], "seen >= '2024-01-09' and region != 'S'"),
    ):
        assert float(run("probability", *words).stdout) == pytest.approx(rows.eval(text).mean(), rel=0.08)
    assert float(run("probability", "age>=60", "--given", "age>=70").stdout) == pytest.approx(1, abs=0.02)
    assert f"mean: {table.query('rating')['mean']:.6g}" in run("query", "rating").stderr
    for words, message in (["age>3", "age>=5"], "twice"), (["age"], "NAME=VALUE"), (["age=1,000"], "one number or"):
        assert message in run("probability", *words).stderr
    data.head(5).to_csv(tmp_path / "rows.csv", index=False)
    run("score", tmp_path / "rows.csv", "--cells", "-o", tmp_path / "cells.csv")
    cells = pd.read_csv(tmp_path / "cells.csv")
    assert list(cells) == ["log_density", *data]
    assert cells[list(data)].to_numpy() == pytest.approx(table.surprise(data.head(5)).to_numpy(), abs=1e-4)
