"""Giving a table's dates their weekly patterns, on the clocks of their own time zone."""

import datetime
import zoneinfo
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .columns import Column, Number, as_floats
from .cycles import plain_cycle, with_cycle
from .domains import infer_domain
from .frames import Frame, is_text

_OFFSET = r"\d:\d\d(?:[.,]\d+)?\s*(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?\s*$"
_ZONE_ROWS = 500


def with_patterns(
    columns: Sequence[Column], arrays: Sequence[pa.Array], frame: Frame, keeps_rules: Callable[[list[Column]], bool]
) -> list[Column]:
    """The columns, with a cycle in the domain of each date if any shows a pattern.

    Times in a zone all move to its clocks together, if one has a pattern there and `keeps_rules` allows it.
    """
    dates = {place: column for place, column in enumerate(columns) if isinstance(column, Number)}
    dates = {place: column for place, column in dates.items() if column.kind == "date" and column.domain.is_inferred}

    def patterned(column: Number, place: int) -> Number:
        return replace(column, domain=with_cycle(column.domain, column.floats(arrays[place])))

    local = {
        place: patterned(_on_clocks(column, arrays[place], zone), place)
        for place, column in dates.items()
        if column.calendar is None and (zone := _zone(column, arrays[place], frame))
    }
    is_wanted = any(column.domain.is_periodic for column in local.values())
    if not (is_wanted and keeps_rules([local.get(place, column) for place, column in enumerate(columns)])):
        local = {}
    dates = {place: local.get(place) or patterned(column, place) for place, column in dates.items()}
    if any(column.domain.is_periodic for column in dates.values()):  # then every date can be read on its clock
        for column in dates.values():
            column.domain = replace(column.domain, cycle=column.domain.cycle or plain_cycle(column.domain))
    return [dates.get(place, column) for place, column in enumerate(columns)]


def _on_clocks(column: Number, array: pa.Array, zone: str) -> Number:
    template = pa.array([], pa.timestamp(column.template.type.unit, zone))
    column = replace(column, template=template, calendar="local")
    values, is_unbounded = column.floats(array), column.domain.low is None and column.domain.high is None
    domain = infer_domain(values, has_natural_zero=False, follows_another=is_unbounded)
    return replace(column, domain=domain, extremes=[float(np.fmin.reduce(values)), float(np.fmax.reduce(values))])


def _zone(column: Number, array: pa.Array, frame: Frame) -> str | None:
    """That of the column's type, or else one that gives the offsets from UTC that its text shows."""
    if (zone := getattr(column.template.type, "tz", None)) != "UTC":
        return zone
    if not is_text((text := frame.array(column.name)).type):
        return None
    rows = np.flatnonzero(array.is_valid())
    rows = rows[:: len(rows) // _ZONE_ROWS + 1]
    offsets = np.array(
        [
            0 if parts is None else int(parts["sign"] + "60") * (60 * int(parts["hours"]) + int(parts["minutes"] or 0))
            for parts in pc.extract_regex(text.take(rows).cast(pa.string()), _OFFSET).to_pylist()
        ]
    )
    if offsets.min() == offsets.max():
        hours, minutes = divmod(abs(int(offsets[0])) // 60, 60)
        return f"{'+' if offsets[0] > 0 else '-'}{hours:02}:{minutes:02}" if offsets[0] else None
    epoch = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
    instants = [epoch + datetime.timedelta(seconds=at) for at in as_floats(column.name, array.take(rows)).tolist()]

    def agrees(zone: zoneinfo.ZoneInfo) -> bool:
        pairs = zip(instants, offsets.tolist(), strict=True)
        return all(at.astimezone(zone).utcoffset() == datetime.timedelta(seconds=offset) for at, offset in pairs)

    # Any zone with the same changes serves. A name such as CET claims the least.
    names = sorted(zoneinfo.available_timezones() - {"localtime"}, key=lambda name: (len(name), name))
    return next((name for name in names if agrees(zoneinfo.ZoneInfo(name))), None)
