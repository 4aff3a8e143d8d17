"""Rules in tables: reading them, finding them, and keeping them in every answer."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import tree_density as td
from tree_density.cli import main
from tree_density.table import streaming

pytestmark = pytest.mark.filterwarnings("ignore::tree_density.table.model.TableNote")
UNTRAINED = td.Training(max_steps=0)


def fit(data, **options):
    return td.fit_table(data, training=UNTRAINED, **{"max_parents": 1} | options)


def bookings(rows=600):
    rng = np.random.default_rng(0)
    start, length, seats = rng.integers(700, 760, rows), rng.integers(0, 30, rows), rng.integers(5, 60, rows)
    taken = rng.binomial(seats, rng.beta(4, 0.7, rows))
    return pd.DataFrame({"start": start, "length": length, "end": start + length, "seats": seats, "taken": taken})


def obeys(rows):
    return bool((rows.start + rows.length == rows.end).all() and (rows.taken <= rows.seats).all())


def with_holes(data, share=0.3):
    return data.mask(np.random.default_rng(1).random(data.shape) < share)


@pytest.fixture(scope="module")
def table():
    return fit(bookings())


@pytest.mark.parametrize("options", [{"max_parents": 1}, {"max_parents": "auto"}, {"components": 2}])
@pytest.mark.parametrize("share", [0, 0.15])
def test_found_rules_hold_in_samples(options, share):
    table = fit(with_holes(bookings().assign(kind=["a", "b", "c"] * 200), share), **options)
    assert table.rules == ["end == start + length", "taken <= seats"]
    assert obeys(table.sample(2000, seed=0))


def test_a_broken_rule_scores_low_if_found_and_is_impossible_if_declared(table):
    data = bookings().head(50)
    declared = fit(bookings(), rules=table.rules)
    assert declared.rules == table.rules
    for broken in data.assign(end=data.end + 1), data.assign(taken=data.seats + 1, start=np.nan):
        assert np.isfinite(scores := table.score(broken)).all()
        assert (scores < table.score(data.where(broken.notna())) - 10).all()
        assert np.isneginf(declared.score(broken)).all()
    with pytest.raises(ValueError, match=r'given breaks the rule "taken <= seats": seats is 10, taken is 20'):
        declared.sample(1, {"seats": 10, "taken": 20})


def test_queries_sum_out_the_missing_parts_of_a_sum(table):
    row = bookings().head(1)
    lengths = np.arange(30)
    whole = row.loc[[0] * 30].assign(length=lengths, start=row.end[0] - lengths)
    scores = table.score(whole)
    assert table.score(row.assign(length=np.nan))[0] == pytest.approx(table.score(row)[0], abs=1e-4)
    assert table.score(row.assign(length=np.nan, start=np.nan))[0] == pytest.approx(
        np.logaddexp.reduce(scores), abs=0.05
    )
    mean = table.query("length", row.drop(columns=["start", "length"]).iloc[0].to_dict())["mean"]
    assert mean == pytest.approx(np.average(lengths, weights=np.exp(scores)), abs=0.3)


def test_queries_on_an_order_agree_with_filtering():
    table = fit(bookings()[["seats", "taken"]])
    rows = table.sample(200_000, seed=0)
    for given, asked in ("taken", "seats"), ("seats", "taken"):
        assert table.query(asked, {given: 30})["mean"] == pytest.approx(rows[rows[given] == 30][asked].mean(), abs=0.3)
        drawn = table.sample(2000, {given: 30}, seed=0)
        assert (drawn.taken <= drawn.seats).all()
        assert (drawn.taken == drawn.seats).mean() == pytest.approx(
            (rows.taken == rows.seats)[rows[given] == 30].mean(), abs=0.05
        )


@pytest.mark.parametrize("options", [{}, {"components": 2}])
def test_queries_that_impute_keep_the_rules(options):
    table, holed = fit(bookings(), **options), with_holes(bookings(200))
    for filled in table.impute(holed), *table.impute(holed, draws=2):
        assert obeys(filled)
        assert filled.where(holed.notna()).equals(holed)


def test_queries_keep_a_sum_of_numbers_on_no_grid():
    parts = np.random.default_rng(0).normal(size=(2, 1000))
    table = fit(pd.DataFrame({"a": parts[0], "b": parts[1], "c": parts.sum(0)}), factor="gaussian")
    rows = table.sample(2000, {"c": 2.0}, seed=0)
    assert np.allclose(rows.a + rows.b, 2, rtol=0, atol=1e-12)
    assert (rows.a.mean(), rows.a.std()) == pytest.approx((1, 0.5**0.5), abs=0.1)


def test_chains_strict_orders_and_names_with_spaces():
    values = np.sort([np.random.default_rng(row).choice(12, 3, replace=False) for row in range(200)])
    data = pd.DataFrame(values, columns=["low end", "class", "high"]).assign(few=np.arange(200) % 3)
    rules = ["`low end` < class < high", "(high + 2) / 2 >= few"]
    rows = fit(data, rules=rules, domains={"high": td.Domain(0, 11)}).sample(3000, seed=0)
    assert ((rows["low end"] < rows["class"]) & (rows["class"] < rows.high) & (rows.high <= 11)).all()
    assert (rows.high + 2 >= 2 * rows.few).all()


@pytest.mark.parametrize(("unit", "text"), [("D", "length"), ("min", "length / 1440")])
def test_a_number_between_two_dates(unit, text):
    rng = np.random.default_rng(0)
    start, length = (
        pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(9000, size=300), unit),
        rng.integers(30, size=300),
    )
    table = fit(pd.DataFrame({"start": start, "length": length, "end": start + pd.to_timedelta(length, unit)}))
    assert table.rules == [f"end == start + {text}"]
    rows = table.sample(1000, seed=0)
    assert (rows.end - rows.start == pd.to_timedelta(rows.length, unit)).all()


def test_chance_gives_no_rule():
    rng = np.random.default_rng(0)
    size = rng.lognormal(size=500)
    data = {"age": rng.integers(18, 90, 500), "height": rng.integers(85, 200, 500), "size": size}
    data |= {"mass": size * rng.uniform(3, 4, 500), "square": data["age"] ** 2}
    sparse = rng.poisson(9, (500, 30)) * (rng.random((500, 30)) < 0.02)
    assert fit(pd.DataFrame(data).join(pd.DataFrame(sparse).add_prefix("x")), factor="gaussian").rules == []


def test_finding_is_off_on_request_or_under_a_given_graph():
    assert fit(bookings(), find_rules=False).rules == fit(bookings(), structure=[("end", "seats")]).rules == []
    table = fit(bookings(), rules="end == start + length", constraints={"required": [("end", "start")]})
    assert ("end", "start") in table.edges
    rows = table.sample(500, seed=0)
    assert (rows.start + rows.length == rows.end).all()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("taken <= sets", 'names "sets", but the columns are "start"'),
        ("taken < seats", r'row \d+ breaks the rule "taken < seats": seats is \d+, taken is'),
        ("taken * seats <= 9", "cannot be read"),
        ("taken = seats", "cannot be read"),
        ("taken != seats", "cannot be read"),
        ("taken <= seats / 0", "cannot be read"),
        ("print(taken) <= 1", "cannot be read"),
        ("1 <= 2", "names no column"),
        ("taken <= kind", 'the rule "taken <= kind" names "kind", which is not modelled as a number'),
    ],
)
def test_a_bad_rule_gets_an_error_that_names_the_cause(rule, message):
    with pytest.raises(ValueError, match=message):
        fit(bookings(60).assign(kind=["a", "b"] * 30), rules=[rule])


def test_a_streamed_file_is_checked_beyond_its_sample(tmp_path, monkeypatch):
    data = bookings(3000)
    data.loc[2500, "taken"] = data.seats[2500] + 1
    data.to_csv(path := tmp_path / "rows.csv", index=False)
    monkeypatch.setattr(
        "tree_density.table.fit.sampled", lambda parts: streaming.Frame.of(data.head(999), td.Reading())
    )
    assert fit(path, stream=True).rules == ["end == start + length"]
    with pytest.raises(ValueError, match="row 2500 breaks"):
        fit(path, stream=True, rules=["taken <= seats"])


def test_the_command_and_a_saved_file_keep_the_rules(tmp_path):
    bookings().to_csv(path := tmp_path / "rows.csv", index=False)
    (config := tmp_path / "fit.toml").write_text('rules = ["taken <= seats"]\nfind_rules = false\n')
    for words, count in (["--rule", "taken <= seats"], 2), (["--config", config], 1):
        result = CliRunner().invoke(main, [*map(str, ["fit", path, "-o", tmp_path / "m", "--max-steps", 0, *words])])
        assert "taken <= seats" in result.output
        loaded = td.load(tmp_path / "m")
        assert len(loaded.rules) == count
        rows = loaded.sample(500, seed=0)
        assert (rows.taken <= rows.seats).all()
        assert np.isneginf(loaded.score(rows.assign(taken=rows.seats + 1))).all()


@pytest.mark.parametrize("rule", ["first <= age", "age >= first"])
def test_an_order_with_a_column_for_adults_keeps_the_children(rule):
    random = np.random.default_rng(0)
    age = random.integers(0, 80, 1000)
    data = pd.DataFrame({"first": np.where(age >= 30, random.integers(15, age.clip(30, 40) + 1), np.nan), "age": age})
    table = td.fit_table(data, rules=[rule], training=td.Training(max_steps=0))
    assert table.edges == [("age", "first")]
    assert (table.sample(4000, seed=0).age < 15).mean() == pytest.approx((age < 15).mean(), abs=0.03)
