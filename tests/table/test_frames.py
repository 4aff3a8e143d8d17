import datetime
import decimal
import math

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.integrate import trapezoid
from scipy.stats import ks_2samp, norm

import tree_density as td
from tests.helpers import BRIEF, START

FAST = {"max_parents": 1, "factor": "gaussian", "training": START}


def test_kinds_are_inferred_and_shown(table):
    expected = "category number number number count number boolean category category date constant"
    assert list(table.kinds.values()) == expected.split()
    assert {frozenset(edge) for edge in table.edges} >= {
        frozenset(own) for own in [("height", "weight"), ("group", "spend")]
    }
    assert table.mutual_information().loc["group", "height"] == pytest.approx(0.63, abs=0.06)
    assert "a point mass at 0" in repr(table)


def test_samples_look_like_the_data(table, people):
    drawn = table.sample(20_000, seed=1)
    assert drawn.dtypes.equals(people.dtypes)
    assert drawn.equals(table.sample(20_000, seed=1))
    assert set(drawn.group) == {"é", "None", "NA"}
    assert set(drawn.country) == {"Peru"}
    assert drawn.height.equals(drawn.height.round(1))
    assert drawn.joined.equals(drawn.joined.dt.normalize())
    assert drawn.share.between(0, 1).all()
    assert drawn.spend.min() == 0
    zeros = [(own.spend == 0).groupby(own.group).mean() for own in (drawn, people)]
    assert (zeros[0] - zeros[1]).abs().max() < 0.06
    for name in "height", "spend", "visits", "share":
        assert ks_2samp(drawn[name], people[name]).statistic < 0.04
    assert drawn.merge(people, on=["weight", "share"]).empty


def test_scores_are_a_density_in_the_units_of_the_data():
    x = np.random.default_rng(0).normal(1e9, 1e3, 5000)
    scores = td.fit_table(pd.DataFrame({"x": x}), factor="gaussian").score(pd.DataFrame({"x": x}))
    assert scores == pytest.approx(norm(x.mean(), x.std()).logpdf(x), abs=1e-3)


def test_an_atom_and_the_rest_add_up_to_one():
    random = np.random.default_rng(0)
    model = td.fit_table(pd.DataFrame({"x": random.exponential(2, 3000) * (random.random(3000) < 0.3)}), training=BRIEF)
    line = np.linspace(1e-4, 40, 20_000)
    assert math.exp(model.score(pd.DataFrame({"x": [0.0]}))[0]) == pytest.approx(0.7, abs=0.03)
    assert trapezoid(np.exp(model.score(pd.DataFrame({"x": line}))), line) == pytest.approx(0.3, abs=0.03)
    assert -1e9 < model.score(pd.DataFrame({"x": [-5.0]}))[0] < -8


def test_columns_are_matched_by_name_and_new_levels_score_low(table, people):
    rows = people.head(50)
    assert table.score(rows.iloc[:, ::-1].assign(extra=1)) == pytest.approx(table.score(rows))
    lower = table.score(rows.assign(floor=99)) - table.score(rows)
    assert ((lower < -5) & (lower > -30)).all()
    assert table.score(rows.head(0)).shape == (0,)
    with pytest.raises(ValueError, match='lacks the column "height"'):
        table.score(rows.drop(columns="height"))
    with pytest.raises(ValueError, match='no level \'x\'; its levels are "NA", "None", "é"'):
        table.sample(1, given={"group": "x"})


def test_queries_and_conditional_samples_agree_with_the_truth(table, people):
    answer = table.query("height", given={"group": "é"})
    assert (answer["mean"], answer["std"]) == pytest.approx((180, 5), abs=0.7)
    assert answer["quantiles"][0.95] == pytest.approx(people.height[people.group == "é"].quantile(0.95), abs=0.7)
    assert table.query("group", given={"height": 190})["é"] > 0.97
    assert table.query("country") == {"Peru": 1}
    assert table.query("joined")["mean"].year == 2021
    drawn = table.sample(2000, given={"height": 181.25, "member": True, "joined": "2021-03-04"}, seed=0)
    assert drawn[["height", "member", "joined"]].drop_duplicates().values.tolist() == [
        [181.25, True, pd.Timestamp("2021-03-04")]
    ]
    assert drawn.weight.mean() == pytest.approx(0.9 * 181.25 - 80, abs=0.4)
    assert table.error == 0


def test_impute_fills_missing_cells_and_touches_nothing_else(table, people):
    whole = people.head(300).astype({"visits": "UInt8", "member": "boolean", "floor": "Int64"}).assign(note="kept")
    whole.index = [f"row {number // 2}" for number in range(300)]
    missing = np.random.default_rng(0).random(whole.shape) < 0.15
    missing[:, -1] = False
    incomplete = whole.mask(missing)
    best, draws = table.impute(incomplete), table.impute(incomplete, draws=2)
    assert incomplete.isna().to_numpy().sum() == missing.sum()
    for filled in best, *draws:
        assert filled.notna().all(axis=None)
        pd.testing.assert_frame_equal(filled.mask(missing), incomplete)
    assert (best.weight - whole.weight)[missing[:, 2]].abs().mean() < 2.6
    assert not draws[0].equals(draws[1])


@pytest.mark.parametrize("library", ["polars", "lazy", "arrow"])
def test_results_come_back_in_the_library_that_went_in(people, library, tmp_path):
    data = pl.from_pandas(people.head(300)).with_columns(
        pl.col("size").cast(pl.String).cast(pl.Enum(["S", "M", "L"])),
        pl.col("joined").dt.date(),
        pl.col("group").cast(pl.Categorical),
    )
    data = data.with_columns(
        pl.when(pl.int_range(300) % 9 != place).then(pl.col(name)) for place, name in enumerate(data.columns)
    )
    data = data.to_arrow() if library == "arrow" else data
    td.fit_table(data.lazy() if library == "lazy" else data, **FAST).save(tmp_path / "model")
    model = td.load(tmp_path / "model")
    for result in model.sample(5), model.impute(data):
        assert type(result) is type(data)
        assert result.schema == data.schema
        assert pl.DataFrame(result).null_count().sum_horizontal().item() == 0


def test_saving_keeps_names_levels_and_types(table, people, tmp_path):
    table.save(tmp_path / "model")
    loaded = td.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.sample(50, seed=3), table.sample(50, seed=3))
    assert loaded.score(people.head(20)) == pytest.approx(table.score(people.head(20)))
    assert [type(next(iter(loaded.query(name)))) for name in ("floor", "member", "group")] == [int, bool, str]
    assert repr(loaded) == repr(table)


def test_unusual_types_and_names_survive():
    random = np.random.default_rng(0)
    seconds = pd.to_timedelta(random.integers(0, 10**7, 200), "s")
    data = pd.DataFrame(
        {
            0: seconds,
            ("a", 1): pd.Timestamp("2024-01-01", tz="Europe/Oslo") + seconds,
            "tiny": 1e-30 * random.normal(size=200),
            "money": [decimal.Decimal(int(own)) / 100 for own in random.integers(100, 10**4, 200)],
            "time": [datetime.time(int(own) // 60, int(own) % 60) for own in random.integers(0, 1440, 200)],
            "mixed": [1, "a"] * 100,
        }
    )
    model = td.fit_table(data, **FAST)
    drawn = model.sample(200, seed=0)
    assert drawn.dtypes.equals(data.dtypes)
    assert (drawn[("a", 1)] - drawn[0] - pd.Timestamp("2024-01-01", tz="Europe/Oslo")).abs().median() < pd.Timedelta(
        "1min"
    )
    assert drawn.tiny.std() == pytest.approx(1e-30, rel=0.3, abs=0)
    assert np.isfinite(model.score(data)).all()


def test_intervals_are_levels_and_come_back_from_imputation(people):
    data = people[["height"]].assign(band=pd.cut(people.height, [0, 170, 300]))
    model = td.fit_table(data, **FAST)
    assert model.query("height", {"band": pd.Interval(170, 300)})["mean"] > 178
    filled = model.impute(data.assign(band=data.band.mask(abs(data.height - 170) > 8)))
    pd.testing.assert_frame_equal(filled, data)


def test_ids_and_free_text_are_set_aside_unless_asked_for(people):
    data = people.head(200).assign(
        row=range(200), user_id=np.arange(200) ** 3, name=[f"person {i}" for i in range(200)]
    )
    with pytest.warns(td.TableNote, match='"row" .IDs.; "user_id" .named as an ID.*; "name" .named'):
        model = td.fit_table(data, **FAST)
    assert list(model.sample(1)) == list(people)
    model = td.fit_table(data, numeric=["row", "floor"], categorical=["name", "visits"], ignore="user_id", **FAST)
    assert [model.kinds[name] for name in ("row", "floor", "name", "visits")] == [
        "count",
        "count",
        "category",
        "category",
    ]


def test_numbers_held_as_text_do_not_become_categories(people):
    text = people.height.astype(str).str.replace(".", ",").where(people.index % 10 > 0, "?")
    with pytest.warns(td.TableNote):
        model = td.fit_table(people[["weight"]].assign(height=text), **FAST)
    assert model.query("height")["mean"] == pytest.approx(people.height.mean(), abs=0.5)
    assert model.impute(people[["weight"]].assign(height=text)).height.str.fullmatch(r"1\d\d(,\d)?").all()


def test_options_name_columns(people):
    data = people[["height", "weight", "member"]].assign(count=np.where(people.member, 3, 1))
    model = td.fit_table(data, weights="count", structure=[("weight", "height")], validation=people.head(50), **FAST)
    assert model.edges == [("weight", "height")]
    assert model.query("member")[True] == pytest.approx(np.average(data.member, weights=data["count"]), abs=0.01)
    model = td.fit_table(data, ignore=["count"], constraints={"required": [("member", "weight")]}, **FAST)
    assert ("member", "weight") in model.edges


def test_a_network_reports_its_monte_carlo_error(people):
    data = people[["group", "height", "weight", "member"]]
    model = td.fit_table(
        data, structure=[("group", "height"), ("height", "weight"), ("group", "weight")], components=2, training=BRIEF
    )
    filled = model.impute(data.head(40).assign(height=np.nan))
    assert 0 < model.error <= model.tolerance
    assert (filled.height - data.height.head(40)).abs().mean() < 2.5


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (pd.DataFrame({"a": [1.5, 2.5, math.inf]}), {}, 'column "a" holds inf in row 2'),
        (pd.DataFrame({"a": [1, 2], "b": [None, None]}), {}, 'column "b" has only missing cells'),
        (pd.DataFrame({"a": []}), {}, "no rows"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "more than one column"),
        (pa.table({"a": [1, 2]}), {"categorical": ["b"]}, 'categorical names "b"'),
        (pa.table({"a": ["x", "y"]}), {"numeric": ["a"]}, "holds 'x' in row 0"),
        (pa.table({"a": [1, 2]}), {"ignore": ["a"]}, "no column is left"),
        (np.zeros((3, 2)), {}, "use td.fit"),
    ],
)
def test_bad_tables_name_the_cause(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        td.fit_table(data, **options)


def test_fit_points_a_data_frame_to_fit_table(people):
    with pytest.raises(TypeError, match="fit_table"):
        td.fit(people[["height"]])
