"""Dates whose stored numbers are not evenly spaced: those written as 20240131, and local days in a time zone."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DAY = 86_400
_YEARS = 1800, 2200  # eight digits that start otherwise are more likely something else
_WRITABLE = np.array(["1000-01-01", "9999-12-31"], "M8[D]").astype(float)
_SAMPLE_ROWS = 50_000
_DAILY_SHARE = 0.99  # a change of the clocks can skip that time of day


def seconds_of_digits(numbers: np.ndarray) -> np.ndarray:
    """Since 1970, of dates such as 20240131. A number that is no date gives NaN."""
    digits = np.nan_to_num(numbers).clip(0, 1e8).astype(np.int64)
    months = (digits // 10_000 - 1970) * 12 + digits // 100 % 100 - 1
    seconds = (months.astype("M8[M]").astype("M8[D]").astype(float) + digits % 100 - 1) * DAY
    return np.where(digits_of_seconds(seconds) == numbers, seconds, np.nan)


def digits_of_seconds(seconds: np.ndarray) -> np.ndarray:
    """The nearest dates, written as 20240131."""
    days = np.rint(seconds / DAY).clip(*_WRITABLE).astype(np.int64).astype("M8[D]")
    months = days.astype("M8[M]")
    year, month = np.divmod(months.astype(np.int64), 12)
    return np.asarray((year + 1970) * 10_000 + (month + 1) * 100 + (days - months).astype(np.int64) + 1, float)


def are_digit_dates(numbers: np.ndarray) -> bool:
    if not _YEARS[0] * 10_000 <= np.fmin.reduce(numbers) <= np.fmax.reduce(numbers) < _YEARS[1] * 10_000:
        return False
    return bool((np.isnan(seconds_of_digits(numbers)) == np.isnan(numbers)).all())


def are_local_days(array: pa.Array) -> bool:
    """Whether these are timestamps at one time of day by their zone's clocks, such as midnight."""
    if getattr(array.type, "tz", None) in (None, "UTC"):
        return False
    sample = array.drop_null()[:: (len(array) - array.null_count) // _SAMPLE_ROWS + 1]
    times = on_clocks(sample, array.type.tz).cast(pa.time64("ns")).view(pa.int64())
    return bool(pc.mode(times)[0]["count"].as_py() >= _DAILY_SHARE * len(times))


def on_clocks(instants: pa.Array, zone: str) -> pa.Array:
    """What the zone's clocks show. A day's first instant is its midnight, even where the clocks skip that."""
    instants = instants.cast(pa.timestamp(instants.type.unit, zone))
    clock = pc.local_timestamp(instants)
    midnight = pc.floor_temporal(clock, unit="day")
    return pc.if_else(pc.equal(in_zone(midnight, instants.type), instants), midnight, clock)


def in_zone(clock: pa.Array, kind: pa.DataType) -> pa.Array:
    """The instants at which the clocks of `kind`'s zone show these times."""
    clock = clock.cast(pa.timestamp(kind.unit), safe=False)
    return pc.assume_timezone(clock, kind.tz, ambiguous="earliest", nonexistent="latest")
