"""Finding the weekly pattern of a column of dates: which days and hours occur, and how often."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import gammaln

from ..domain import Cycle, Domain
from .calendars import DAY

HOUR, WEEK = 3600, 7 * DAY
_SAMPLE_ROWS = 20_000
_SIGNIFICANT = 5.0  # standard errors of a skewed statistic, which chance passes about once in a thousand
_EVIDENCE = 4.0  # nats for closing slots, beyond those that choosing them costs
_LEAST_GAIN = 0.005  # nats a row
_HEAPING = 4  # a true atom is this many times as frequent as the same time in nearby weeks


def plain_cycle(domain: Domain) -> Cycle:
    """A week with no pattern. Its slots begin between the points of the grid."""
    return Cycle(domain.anchor % domain.step - domain.step / 2 if domain.step else 0, WEEK)


def with_cycle(domain: Domain, seconds: np.ndarray) -> Domain:
    """`domain` with the pattern of these times, if they show one that cannot be chance."""
    slot, seconds = max(HOUR / 2, domain.step or 0), seconds[~np.isnan(seconds)]
    if DAY % slot:
        return domain
    cycle, atoms = plain_cycle(domain), _true_atoms(domain, seconds)
    slots = ((seconds[~np.isin(seconds, atoms)] - cycle.start) // slot).astype(np.int64)
    if not len(slots):
        return domain
    sample = slots if len(slots) <= _SAMPLE_ROWS else np.random.default_rng(0).choice(slots, _SAMPLE_ROWS)
    shares = _weekly_shares(sample, round(DAY / slot))
    if shares.min() == shares.max():
        return domain
    seen = np.bincount(slots % len(shares), minlength=len(shares)) * shares.sum() / len(slots)
    shares = shares + seen * (shares == 0)

    def reached(end: float | None, extreme: float) -> float | None:
        """An end cell takes a whole tail, so it must be open."""
        is_open = end is None or shares[int((end - cycle.start) // slot) % len(shares)]
        return end if is_open else extreme

    low, high = reached(domain.low, seconds.min()), reached(domain.high, seconds.max())
    cycle = cycle._replace(shares=tuple(float(f"{share:.4g}") for share in shares / shares.mean()))
    return replace(domain, low=low, high=high, atoms=atoms, origin=domain.step and domain.anchor, cycle=cycle)


def nearest_open(domain: Domain, values: np.ndarray) -> np.ndarray:
    """Each value that is in a closed slot, as a mean can be, moves to the nearest value that is not."""
    if domain.cycle is None or not domain.has_gaps:
        return values
    start, period, shares = domain.cycle
    width, margin = period / len(shares), (domain.step or 1e-3) / 2
    opens = np.flatnonzero(np.tile(shares, 3)) * width - period  # with the weeks before and after
    phase = (values - start) % period
    later = opens.searchsorted(phase, "right").clip(max=len(opens) - 1)
    ahead, back = opens[later] + margin - phase, phase - (opens[later - 1] + width - margin)
    return values + np.where(back <= margin, 0, np.where(ahead < back, ahead, -back))


def _true_atoms(domain: Domain, seconds: np.ndarray) -> np.ndarray:
    """Those that are more than a busy day of every week."""
    atoms = np.array(domain.point_masses)
    if not len(atoms):
        return atoms
    wanted, ordered = atoms[:, None] + WEEK * np.array([0, -2, -1, 1, 2]), np.sort(seconds)
    counts = ordered.searchsorted(wanted, "right") - ordered.searchsorted(wanted)
    return np.asarray(atoms[counts[:, 0] > _HEAPING * (1 + counts[:, 1:].mean(1))])


def _weekly_shares(slots: np.ndarray, in_day: int) -> np.ndarray:
    """A product of effects, each kept only if it shows: of the hour, its halves, the weekday, and the two together."""
    shares, in_hour = np.ones(7 * in_day), 2 if in_day == 48 else 1
    for width in dict.fromkeys([in_hour, 1]) if in_day > 1 else ():
        shares = _refined(shares, slots, width, in_day)
    # If the hours that occur run through midnight, as on another zone's clocks, the day turns when they pause.
    turn = int(shares.argmin()) if shares.min() == 0 and shares[0] and shares[-1] else 0
    shares = np.roll(_refined(np.roll(shares, -turn), slots - turn, in_day, 7 * in_day), turn)
    return _refined(shares, slots, in_hour, 7 * in_day) if in_day > 1 else shares


def _refined(shares: np.ndarray, slots: np.ndarray, width: int, period: int) -> np.ndarray:
    """`shares`, times an effect for each run of `width` slots in a `period`. Each period is one replicate."""
    size, (periods, row) = period // width, np.unique(slots // period, return_inverse=True)
    counts = np.bincount(row * size + slots % period // width, minlength=len(periods) * size).reshape(-1, size)
    every = periods[:, None] * period + np.arange(period)
    exposure = shares[every % len(shares)] * ((every >= slots.min()) & (every <= slots.max()))
    exposure = exposure.reshape(len(periods), size, width).sum(2)
    effect = _closures(counts, exposure)
    effect = effect * _unevenness(counts, exposure * effect)
    return np.asarray(shares * np.resize(effect.repeat(width), len(shares)))


def _expected(counts: np.ndarray, exposure: np.ndarray) -> np.ndarray:
    return np.asarray(counts.sum(1, keepdims=True) * exposure / exposure.sum(1, keepdims=True))


def _closures(counts: np.ndarray, exposure: np.ndarray) -> np.ndarray:
    """0 for the slots that are always empty, unless the occupied ones could have missed them by chance."""

    def log_choose(n: Any, k: Any) -> float:
        return float(gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1))

    totals, chances, occupied = counts.sum(0), np.count_nonzero(exposure, 0), np.count_nonzero(counts)
    is_empty = (totals == 0) & (chances > 1)
    evidence = log_choose(chances.sum(), occupied) - log_choose(chances[~is_empty].sum(), occupied)
    expected = _expected(counts, exposure)[:, is_empty].sum()
    if min(evidence - log_choose(np.count_nonzero(chances), is_empty.sum()), expected) < _EVIDENCE:
        return np.ones(len(totals))
    # Good and Turing: the slots never seen are together as common as those seen once.
    return np.where(is_empty, min(1, (totals == 1).sum() / expected), 1.0)


def _unevenness(counts: np.ndarray, exposure: np.ndarray) -> np.ndarray:
    """The ratio of counts to their expectation, if different periods depart from that in the same way.

    The test is a U-statistic: the sum of the products of two periods' departures, over its standard error. So a
    crowd on one day, however large, is no pattern.
    """
    expected = _expected(counts, exposure)
    departures = (counts - expected) / counts.sum(1, keepdims=True)
    squares = np.square(departures).sum(1)
    agreement = np.square(departures.sum(0)).sum() - squares.sum()
    variance = 2 * (np.square(departures.T @ departures).sum() - np.square(squares).sum())
    ratio = (counts.sum(0) + 0.5) / (expected.sum(0) + 0.5)
    is_real = agreement > _SIGNIFICANT * math.sqrt(max(variance, 1e-12))
    return ratio if is_real and counts.sum(0) @ np.log(ratio) > _LEAST_GAIN * counts.sum() else np.ones(len(ratio))
