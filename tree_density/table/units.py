"""A column's own numbers, and the core's: an exact change of units, and the decimals of a grid."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..domain import Domain

_MOST_DECIMALS = 15


@dataclass(frozen=True)
class Units:
    """The core sees (value - centre) / unit, so that the numbers waste neither the digits nor the range of a float."""

    centre: float = 0.0
    unit: float = 1.0

    @classmethod
    def of(cls, values: np.ndarray) -> "Units":
        """They change nothing for ordinary numbers. `values` has NaN in its missing cells."""
        sample = values[:: max(1, len(values) // 20_000) | 1]
        sample = values if np.isnan(sample).mean() > 0.5 else sample
        low, centre, high = np.nanquantile(sample, [0.1, 0.5, 0.9], method="nearest").tolist()
        spread = high - low or float(np.nanmax(values) - np.nanmin(values))
        is_ordinary = 1e-12 < spread < 1e12 or not spread
        return cls(centre * (abs(centre) > 100 * spread), 1.0 if is_ordinary else 2.0 ** round(math.log2(spread)))

    def to_core(self, values: Any) -> Any:
        return values if self == Units() else (values - self.centre) / self.unit

    def from_core(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float64) * self.unit + self.centre

    def domain(self, domain: Domain) -> Domain:
        """`domain`, as the core sees it."""
        if self == Units():
            return domain
        low, high = map(self.to_core, domain.ends)
        step, origin = domain.step, None
        if step is not None:
            step, origin = step / self.unit, self.to_core(on_grid(np.array(self.centre), domain))
        if cycle := domain.cycle:
            cycle = cycle._replace(start=self.to_core(cycle.start), period=cycle.period / self.unit)
        atoms = map(self.to_core, domain.atoms)
        return replace(domain, low=low, high=high, step=step, origin=origin, atoms=atoms, cycle=cycle)


def decimals(domain: Domain) -> int | None:
    """How many the points of its grid have, if it has one that decimals can write."""
    if (step := domain.step) is None:
        return None
    exact = (n for n in range(_MOST_DECIMALS) if round(step, n) == step and round(domain.anchor, n) == domain.anchor)
    return next(exact, None)


def on_grid(values: np.ndarray, domain: Domain) -> np.ndarray:
    """The nearest points of the grid, if there is one: 0.3, and not 0.30000000000000004."""
    if domain.step is None:
        return values
    points = np.rint((values - domain.anchor) / domain.step) * domain.step + domain.anchor
    return points if (places := decimals(domain)) is None else np.round(points, places) + 0.0
