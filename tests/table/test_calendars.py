"""Weekdays and hours keep their pattern, in samples and in scores."""

import numpy as np
import pandas as pd
import pytest

import tree_density as td

pytestmark = pytest.mark.filterwarnings("ignore::tree_density.table.model.TableNote")
WORKDAYS = pd.bdate_range("2022-01-03", periods=400)


def fit(data, **options):
    return td.fit_table(data, training=td.Training(max_steps=0), **options)


def shares(values, size):
    return np.bincount(values, minlength=size) / len(values)


def office_times(rows=1500):
    rng = np.random.default_rng(0)
    minutes = rng.triangular(9 * 60, 10 * 60, 17 * 60, rows).astype(int)
    return pd.Series(WORKDAYS[rng.integers(400, size=rows)] + pd.to_timedelta(minutes, "min"))


def test_scores_of_days_sum_to_the_shares_in_samples(tmp_path):
    weights = np.array([4, 1, 1, 1, 2])[WORKDAYS.day_of_week]
    days = pd.Series(np.random.default_rng(0).choice(WORKDAYS, 2000, p=weights / weights.sum()))
    fit(pd.DataFrame({"day": days})).save(tmp_path / "model")
    table, every = td.load(tmp_path / "model"), pd.date_range("2018-01-01", "2028-01-01")
    scores, drawn = (
        table.score(pd.DataFrame({"day": every})),
        shares(table.sample(20_000, seed=0).day.dt.day_of_week, 7),
    )
    assert np.isfinite(scores).all()
    assert np.exp(scores).sum() == pytest.approx(1, abs=1e-3)
    assert not drawn[5:].any()
    assert np.bincount(every.day_of_week, np.exp(scores)) == pytest.approx(drawn, abs=0.012)
    assert drawn == pytest.approx(shares(days.dt.day_of_week, 7), abs=0.02)


@pytest.mark.parametrize("zone", [None, "Europe/Paris", "Australia/Sydney", "Asia/Kolkata"])
@pytest.mark.parametrize("as_file", [False, True])
def test_office_hours_stay_office_hours(zone, as_file, tmp_path):
    data = pd.DataFrame({"time": office_times().dt.tz_localize(zone)})
    data.to_csv(path := tmp_path / "times.csv", index=False)
    table = fit(path if as_file else data)
    drawn = table.sample(10_000, seed=0).time
    assert drawn.dt.hour.between(9, 16).all()
    assert drawn.dt.day_of_week.max() == 4
    assert shares(drawn.dt.hour, 24) == pytest.approx(shares(data.time.dt.hour, 24), abs=0.02)
    assert table.score(path if as_file else data) == pytest.approx(table.score(data))


def test_a_wait_in_working_days_keeps_its_order_and_its_length():
    rng = np.random.default_rng(0)
    ordered, wait = rng.integers(390, size=1000), rng.integers(1, 4, 1000)
    data = pd.DataFrame({"ordered": WORKDAYS[ordered], "shipped": WORKDAYS[ordered + wait]})
    rows = fit(data, rules=["ordered < shipped"]).sample(4000, seed=0)
    assert max(rows.ordered.dt.day_of_week.max(), rows.shipped.dt.day_of_week.max()) == 4
    waits = np.busday_count(*(rows[name].to_numpy().astype("M8[D]") for name in rows))
    assert waits.min() == 1
    assert (waits.mean(), waits.std()) == pytest.approx((wait.mean(), wait.std()), abs=0.15)


def test_queries_keep_the_weekdays():
    rng = np.random.default_rng(0)
    place = rng.integers(400, size=1000)
    table = fit(data := pd.DataFrame({"day": WORKDAYS[place], "sales": place + rng.normal(0, 20, 1000)}))
    assert table.sample(1000, {"sales": 200.0}, seed=0).day.dt.day_of_week.max() == 4
    holed = data.head(100).assign(day=pd.NaT)
    for filled in table.impute(holed), *table.impute(holed, draws=1):
        assert filled.day.dt.day_of_week.max() == 4
    summed = np.logaddexp.reduce(table.score(pd.DataFrame({"day": pd.date_range("2021", "2024"), "sales": 200.0})))
    assert table.score(holed.head(1).assign(sales=200.0))[0] == pytest.approx(summed, abs=0.05)


def test_chance_gives_no_pattern():
    rng, start = np.random.default_rng(0), pd.Timestamp("2020-01-01")
    crowds = rng.integers(2000, size=12)
    columns = {
        "seconds": pd.to_timedelta(rng.integers(10**8, size=600), "s"),
        "days": pd.to_timedelta(rng.integers(300, size=600), "D"),
        "crowds": pd.to_timedelta(rng.choice(crowds, 600), "D"),
        "one burst": pd.to_timedelta(rng.normal(0, 9000, 600).round(), "s"),
    }
    table = fit(pd.DataFrame({name: start + values for name, values in columns.items()}), factor="gaussian")
    assert [domain.cycle for domain in table.domains.values()] == [None] * 4
