"""How a column of numbers lies on the core's real line: its precision, its bounds and its atoms (point masses)."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

_SAMPLE_ROWS = 20_000
_FAR = 6.0  # the normal score that stands for an end of the line
_SAVED_ATOMS = "spikes"  # their key in the file format


@dataclass
class Scale:
    """Values lie between `low` and `high`, and on a grid of `step` through `origin` if it is not 0.

    The core sees (value - centre) / unit. A column with atoms is instead taken to normal scores, along the
    line through `knots` and `scores`. There each atom is spread over an interval of its own probability.
    """

    low: float
    high: float
    step: float
    origin: float
    decimals: int | None
    centre: float = 0.0
    unit: float = 1.0
    atoms: list[float] = field(default_factory=list)
    knots: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, values: np.ndarray, precision: float, has_natural_zero: bool) -> "Scale":
        """For float64 `values` with NaN in their missing cells, which were stored to this relative `precision`."""
        least, most = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
        sample = values[:: max(1, len(values) // _SAMPLE_ROWS) | 1]
        if np.isnan(sample).mean() > 0.5:
            sample = values[~np.isnan(values)]
        sample = np.sort(np.append(sample[~np.isnan(sample)], [least, most] if len(sample) < len(values) else []))
        step, decimals = _grid(sample, precision)
        scale = cls(*_bounds(sample, step, has_natural_zero), step, least, decimals)
        centre, spread = float(np.median(sample)), float(np.diff(np.quantile(sample, [0.1, 0.9]))[0]) or most - least
        # The core works in float32, whose digits and range the numbers must not waste.
        scale.centre = centre * (abs(centre) > 100 * spread)
        scale.unit = 1.0 if 1e-12 < spread < 1e12 or not spread else spread
        scale._find_atoms(sample)
        return scale

    def description(self) -> dict[str, Any]:
        return {_SAVED_ATOMS if name == "atoms" else name: value for name, value in asdict(self).items()}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> "Scale":
        return cls(**{"atoms" if name == _SAVED_ATOMS else name: value for name, value in description.items()})

    def _find_atoms(self, sample: np.ndarray) -> None:
        values, counts = np.unique(sample, return_counts=True)
        shares, beside = counts / len(sample), np.pad(counts, 1)
        is_adjacent = np.pad(np.diff(values) < 1.5 * self.step, 1)
        neighbours = np.maximum(beside[:-2] * is_adjacent[:-1], beside[2:] * is_adjacent[1:]) + 1
        stands_out = (counts > 1.5 * neighbours + 4 * np.sqrt(neighbours)) & (shares > 0.005)
        if len(values) < 2 or not (stands_out | (shares > 0.15) & (counts > 5)).any():
            return
        is_atom = (counts >= 5) & (shares > 0.002) & (stands_out | bool(self.step))
        above = np.cumsum(counts)
        marks = np.searchsorted(above, np.linspace(0, len(sample), 2 + min(48, int(counts[~is_atom].sum()) // 25)))
        rest = np.flatnonzero(~is_atom)  # and knots among the other values alone, however few they are
        marks = np.append(marks, rest[np.linspace(0, len(rest) - 1, min(24, len(rest) // 12)).astype(int)])
        marks = np.setdiff1d(np.append(marks.clip(max=len(values) - 1), [0, len(values) - 1]), np.flatnonzero(is_atom))
        half = self._half_width(values[is_atom])
        knots = np.concatenate([values[marks], values[is_atom] - half, values[is_atom] + half])
        levels = np.concatenate([(above - counts / 2)[marks], (above - counts)[is_atom], above[is_atom]]) / len(sample)
        order = np.argsort(knots)
        # Each stretch between two atoms that could hold a value gets a little probability, even if it holds none.
        extra = np.append(0, np.cumsum(np.where(np.diff(knots[order]) > 1.01 * self.step / 2, 0.2, 0.001))) / len(
            sample
        )
        self.knots, self.scores = (
            knots[order].tolist(),
            ndtri((levels[order] + extra) / (1 + extra[-1])).clip(-_FAR, _FAR).tolist(),
        )
        self.atoms = values[is_atom].tolist()

    def _half_width(self, values: np.ndarray) -> np.ndarray:
        return np.full_like(values, 0.499 * self.step) if self.step else 1e-10 * (np.abs(values) + self.unit * 1e-6)

    def _line(self) -> tuple[np.ndarray, np.ndarray]:
        """The knots and their scores, with ends that reach far out."""
        reach = (self.knots[-1] - self.knots[0]) * 1e6
        knots = np.array([self.knots[0] - reach, *self.knots, self.knots[-1] + reach])
        return knots, np.array([self.scores[0] - 4e6, *self.scores, self.scores[-1] + 4e6])

    def encode(self, values: np.ndarray, place: np.ndarray | float = 0.5) -> tuple[np.ndarray, np.ndarray | float]:
        """The core's values, and the log-Jacobians. `place` says where in its interval an atom's value falls."""
        if not self.knots:
            is_plain = not self.centre and self.unit == 1
            return values if is_plain else (values - self.centre) / self.unit, -math.log(self.unit)
        knots, scores = self._line()
        segment = (np.searchsorted(knots, values) - 1).clip(0, len(knots) - 2)
        low, high, width = scores[segment], scores[segment + 1], np.diff(knots)[segment]
        slope = (high - low) / width
        dequantised = (values + (place - 0.5) * self.step).clip(knots[segment], knots[segment + 1])
        is_atom = np.isin(segment, np.searchsorted(knots, self.atoms) - 1)
        bottom, top = ndtr(scores)[segment], ndtr(scores)[segment + 1]
        z = np.where(is_atom, ndtri(bottom + place * (top - bottom)), low + slope * (dequantised - knots[segment]))
        # An atom scores its probability, or on a grid its density, as the values beside it do.
        of_atom = np.log((top - bottom).clip(min=1e-300) / (self.step or 1)) + 0.5 * (z**2 + math.log(math.tau))
        return z, np.where(is_atom, of_atom, np.log(slope.clip(min=1e-300)))

    def decode(self, z: np.ndarray, is_draw: bool) -> np.ndarray:
        """A draw that falls out of bounds is reflected, so that it makes no atom there."""
        if self.knots:
            knots, scores = self._line()
            values, atoms = np.interp(z, scores, knots), np.array(self.atoms or [np.nan])
            nearest = atoms[np.searchsorted((atoms[1:] + atoms[:-1]) / 2, values)]
            values = np.where(np.abs(values - nearest) <= 1.001 * self._half_width(nearest), nearest, values)
        else:
            values = z * self.unit + self.centre
        if is_draw:
            low, high = self.low - self.step / 2, self.high + self.step / 2
            values = np.where(values < low, 2 * low - values, np.where(values > high, 2 * high - values, values))
        return values.clip(self.low, self.high)

    def best(self, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """The mean value, given the mean and the spread on the core's line; or an atom, if that is the likelier."""
        if not self.knots:
            return self.decode(mean, is_draw=False)
        values = self.decode(mean[:, None] + spread[:, None] * ndtri((np.arange(33) + 0.5) / 33), is_draw=False)
        return np.where((values == values[:, 16:17]).mean(1) > 0.5, values[:, 16], values.mean(1))

    def rounded(self, values: np.ndarray) -> np.ndarray:
        if self.decimals is None:
            return values
        return np.round(np.rint((values - self.origin) / self.step) * self.step + self.origin, self.decimals) + 0.0


def _grid(sample: np.ndarray, precision: float) -> tuple[float, int | None]:
    """The widest step that all the values keep to, and its decimals."""
    for decimals in range(13):
        scaled = sample * 10.0**decimals
        if (decimals and np.abs(scaled).max() * precision > 0.05) or np.abs(scaled).max() > 2**62:
            break
        if (np.abs(scaled - (whole := np.rint(scaled))) <= 2 * precision * np.abs(scaled)).all():
            differences = np.unique(whole - whole[0]).astype(np.int64)
            return max(1, int(np.gcd.reduce(differences)) if len(differences) > 6 else 1) / 10**decimals, decimals
    return 0.0, None


def _bounds(sample: np.ndarray, step: float, has_natural_zero: bool) -> tuple[float, float]:
    """Where the values crowd against an end, that end. Otherwise a sign that none crosses, and 1 or 100."""
    least, near_least, lower, upper, near_most, most = np.quantile(sample, [0, 0.03, 0.25, 0.75, 0.97, 1]).tolist()
    low, high = -1e300, 1e300
    if has_natural_zero and least >= 0:
        low = least - (math.ceil(least / step - 1e-6) - 1) * step if step and least else least * 1e-3
        for end in 1, 100:
            if end / 2 < most <= end:
                high = least + (end - least + 1e-9) // step * step if step else end
    elif has_natural_zero and most <= 0:
        high = most if step else most * 1e-3
    reach = 0.2 * (upper - lower) if len(sample) >= 60 else -1
    return least if near_least - least <= reach else low, most if most - near_most <= reach else high
