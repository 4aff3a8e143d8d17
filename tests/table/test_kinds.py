import datetime

import numpy as np
import pandas as pd
import pytest

import tree_density as td
from tree_density.table.calendars import are_digit_dates, digits_of_seconds, seconds_of_digits

pytestmark = pytest.mark.filterwarnings("ignore::tree_density.TableNote")
UNTRAINED = {"training": td.Training(max_steps=0)}
DAYS = pd.date_range("2017-01-01", periods=500)


def digits(days):
    return days.strftime("%Y%m%d").astype(int).to_numpy()


def test_digits_follow_the_calendar():
    days = pd.date_range("1899-12-01", "2101-03-01", unit="s")
    assert (seconds_of_digits(digits(days)) == days.asi8).all()
    assert (digits_of_seconds(days.asi8) == digits(days)).all()
    for stray in 20230229, 20241301, 20240100, 20240131.5, 30000101:
        assert not are_digit_dates(np.array([20240131.0, stray]))


@pytest.mark.parametrize("dtype", ["int32", "float64", "Int64"])
def test_dates_written_as_numbers_stay_dates(dtype, tmp_path):
    td.fit_table(pd.DataFrame({"day": digits(DAYS)}, dtype=dtype), **UNTRAINED).save(tmp_path / "model")
    table = td.load(tmp_path / "model")
    drawn = table.sample(1000, seed=0).day
    assert drawn.dtype == dtype and "20170101 to 20180515" in str(table)
    assert pd.to_datetime(drawn.astype(int).astype(str), format="%Y%m%d", errors="coerce").notna().all()
    every_day = pd.DataFrame({"day": digits(pd.date_range("2012-01-01", "2023-01-01"))})
    assert np.exp(table.score(every_day)).sum() == pytest.approx(1, abs=0.002)
    assert table.query("day", given={"day": "20170228"})["mean"] == 20170228
    with pytest.raises(ValueError, match=r'"day" holds dates .* not 20170229'):
        table.score(pd.DataFrame({"day": [20170229]}))


def test_a_missing_date_is_filled_in_the_form_of_its_file(tmp_path):
    data = pd.DataFrame({"day": [*map(str, digits(DAYS)), ""], "shop": "a"})
    data.to_csv(path := tmp_path / "days.csv", index=False)
    filled = td.fit_table(path, **UNTRAINED).impute(path, as_text=True).day
    assert list(filled[:-1]) == list(data.day[:-1]) and filled.iloc[-1] in set(data.day[200:300])
    assert td.fit_table(path, numeric="day", **UNTRAINED).kinds["day"] == "count"


@pytest.mark.parametrize(("zone", "hour"), [("Europe/Paris", 0), ("America/New_York", 9), ("America/Sao_Paulo", 0)])
def test_a_local_time_of_day_survives_daylight_saving(zone, hour):
    days = (DAYS + pd.Timedelta(hours=hour)).tz_localize(zone, nonexistent="shift_forward")
    data = pd.DataFrame({"day": days})
    table = td.fit_table(data, **UNTRAINED)
    drawn = table.sample(2000, seed=0).day
    assert drawn.dtype == days.dtype and (drawn.dt.hour == hour).mean() > 0.99
    assert (table.score(data) == table.score(pd.DataFrame({"day": days.tz_convert("UTC")}))).all()
    given = {"day": datetime.datetime(2017, 7, 1, hour)}
    assert table.sample(1, given=given).day[0] == pd.Timestamp(given["day"], tz=zone)


def test_a_few_numerals_and_a_word_are_levels():
    table = td.fit_table(pd.DataFrame({"doors": ["2", "3", "4", "5"] * 20 + ["van"]}))
    assert set(table.query("doors")) == {"2", "3", "4", "5", "van"}
    with pytest.raises(ValueError, match="'van' in row 80, among numbers"):
        td.fit_table(pd.DataFrame({"age": [*map(str, range(20, 60))] * 2 + ["van"]}))


def test_a_category_that_determines_another_does_so_in_samples():
    towns = np.random.default_rng(1).integers(50, size=200)
    drawn = td.fit_table(pd.DataFrame({"town": towns, "county": towns // 5}).map("x{}".format)).sample(2000, seed=0)
    codes = drawn.map(lambda level: int(level[1:]))
    assert (codes.town // 5 == codes.county).mean() > 0.95
