"""The values that a number can take: bounds, a grid and point masses."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

ESCAPE = 1e-7
"""The probability of all the values outside a domain that was only inferred. They are scored, but never drawn."""
MAX_ATOMS = 255
_ROUNDING = 2 * torch.finfo(torch.float32).eps


class Cycle(NamedTuple):
    """A pattern that repeats, such as that of a week."""

    start: float
    period: float
    shares: tuple[float, ...] = (1.0,)
    """How common each of its equal slots is. A slot with 0 is closed: it is scored as an escape, and never drawn."""


@dataclass(frozen=True)
class Domain:
    """The values that a number can take.

    A cell on a grid scores log(probability / step), and any other atom its log-probability.

    Args:
        low: The least value, if there is one.
        high: The greatest value, if there is one.
        step: The spacing of a grid, if the values lie on one.
        atoms: Values that have a probability of their own, such as a payment of exactly 0.
        origin: A point of the grid. By default it is `low`, or else 0.
        is_inferred: Whether the domain was only read from data. A value outside it is then very unlikely,
            and otherwise impossible.
        cycle: A pattern that repeats along the values, which `fit_table` finds in dates.

    Example:
        >>> pixel, count, payment = Domain(0, 255, step=1), Domain(0, step=1), Domain(0, step=0.01, atoms=[0])
        >>> print(payment)
        at least 0, in steps of 0.01, with a point mass at 0
    """

    low: float | None = None
    high: float | None = None
    step: float | None = None
    atoms: Iterable[float] = ()
    _: KW_ONLY
    origin: float | None = None
    is_inferred: bool = False
    cycle: Cycle | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, unbounded in ("low", -math.inf), ("high", math.inf), ("step", None), ("origin", None):
            value = None if getattr(self, name) is None else _number(getattr(self, name), name)
            object.__setattr__(self, name, None if value == unbounded else value)
        if not isinstance(self.atoms, Iterable):
            raise TypeError(f"atoms must be a list of numbers, not {self.atoms!r}")
        object.__setattr__(self, "atoms", tuple(sorted({_number(atom, "an atom") for atom in self.atoms})))
        if self.cycle is not None:
            start, period, shares = self.cycle
            object.__setattr__(self, "cycle", Cycle(float(start), float(period), tuple(map(float, shares))))

    def __str__(self) -> str:
        low, high, atoms = self.low, self.high, self.point_masses
        bounds = [f"{word} {end:.10g}" for word, end in (("at least", low), ("at most", high)) if end is not None]
        phrases = [f"from {low:.10g} to {high:.10g}"] if len(bounds) == 2 else bounds
        if self.step is not None:
            phrases.append("whole" if self.step == 1 and self.anchor % 1 == 0 else f"in steps of {self.step:.10g}")
        if atoms:
            phrases.append(f"with {len(atoms)} point masses" if atoms[1:] else f"with a point mass at {atoms[0]:.10g}")
        return ", ".join(phrases) or "any number"

    @property
    def point_masses(self) -> tuple[float, ...]:
        return tuple(self.atoms)

    @property
    def is_periodic(self) -> bool:
        return self.cycle is not None and len(self.cycle.shares) > 1

    @property
    def has_gaps(self) -> bool:
        """Whether its cycle has a closed slot."""
        return self.cycle is not None and 0 in self.cycle.shares

    @property
    def plain(self) -> "Domain":
        """Its bounds and its grid alone."""
        return replace(self, atoms=(), cycle=self.cycle and Cycle(*self.cycle[:2]))

    @property
    def anchor(self) -> float:
        """A point of the grid."""
        return next((point for point in (self.origin, self.low) if point is not None), 0.0)

    @property
    def ends(self) -> tuple[float, float]:
        """The least and the greatest value, which are on the grid if there is one."""
        low, high = -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high
        if self.step and self.low is not None:
            low = self.anchor + self.step * math.ceil((low - self.anchor) / self.step - 1e-6)
        if self.step and self.high is not None:
            high = self.anchor + self.step * math.floor((high - self.anchor) / self.step + 1e-6)
        return low if self.low is None else max(low, self.low), high if self.high is None else min(high, self.high)

    @property
    def is_continuous(self) -> bool:
        return self.step is None and not self.atoms

    def checked(self, column: object) -> "Domain | None":
        """None if it allows every number. `column` is for the message, if it contradicts itself."""
        numbers = self.low, self.high, self.step, self.origin, *self.atoms
        fault = None
        if wild := [number for number in numbers if number is not None and not math.isfinite(number)]:
            fault = f"holds {wild[0]}"
        elif self.step is not None and self.step <= 0:
            fault = f"has the step {self.step:g}, which is not positive"
        elif self.ends[0] > self.ends[1] or (self.ends[0] == self.ends[1] and self.step is None):
            fault = f"has no room between low={self.low:g} and high={self.high:g}"
        elif stray := [atom for atom in self.atoms if not Domain(self.low, self.high)._spans(atom)]:
            fault = f"has an atom at {stray[0]:g}, which is outside its bounds"
        elif len(self.point_masses) > MAX_ATOMS:
            fault = f"has {len(self.point_masses)} atoms, and the limit is {MAX_ATOMS}"
        if fault:
            raise ValueError(f"the domain of column {column} {fault}")
        return None if self.is_continuous and self.low is None and self.high is None and not self.cycle else self

    def _spans(self, value: float) -> bool:
        return self.ends[0] <= value <= self.ends[1]


def _number(value: object, name: str) -> float:
    if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
        raise TypeError(f"in a Domain, {name} must be a number, not {value!r}")
    return float(value)


class Domains(NamedTuple):
    """The domains of several variables, as (variables, 1) tensors. The methods take (variables, rows) values."""

    low: Tensor
    high: Tensor
    """These are infinite where there is no bound."""
    step: Tensor
    """0 where there is no grid."""
    origin: Tensor
    zero: Tensor
    """Where the recorded number 0 lies in these units. Rounding grows with the distance from it, and from 0."""
    unit: Tensor
    """The length of one recorded unit in these units. It is the measure of an atom that is on no grid."""
    atoms: Tensor
    """(variables, slots), with infinity in the empty slots."""

    @classmethod
    def of(cls, domains: Sequence[Domain], device: torch.device | str) -> "Domains":
        """In the recorded units, and in float64."""
        slots = max((len(domain.point_masses) for domain in domains), default=0)
        rows = {
            domain: (*domain.ends, domain.step or 0, domain.anchor, 0, 1, *domain.atoms, *[math.inf] * slots)[
                : 6 + slots
            ]
            for domain in set(domains)
        }
        table = torch.tensor([rows[domain] for domain in domains], dtype=torch.float64, device=device)
        return cls(*table.view(len(domains), 6 + slots).split([1] * 6 + [slots], 1))

    def standardised(self, loc: Tensor, scale: Tensor) -> "Domains":
        """For the values (x - loc) / scale. The origin moves near `loc`, so that few steps are ever added up."""
        loc, scale = loc.double()[:, None], scale.double()[:, None]
        origin = self.origin + self.step * ((loc - self.origin) / self.step).round().nan_to_num(0, 0, 0)
        low, high, origin, zero, atoms = ((at - loc) / scale for at in (*self[:2], origin, self.zero, self.atoms))
        return Domains(low, high, self.step / scale, origin, zero, self.unit / scale, atoms)

    @property
    def restricts(self) -> Tensor:
        """(variables, 1): whether each is anything but the real line."""
        return self.low.isfinite() | self.high.isfinite() | (self.step > 0) | self.atoms.isfinite().any(1, True)

    def select(self, chosen: Tensor) -> "Domains":
        return Domains(*(each[chosen] for each in self))

    def rounding(self, values: Tensor) -> Tensor:
        """How far float32 may have moved a value. On a grid, it is at least a small part of a step."""
        reach = _ROUNDING * (values.abs() + self.zero.abs())
        if values.dtype == torch.float64:  # which tells cells apart where float32 cannot
            reach = torch.minimum(reach, 0.501 * self.step.where(self.step > 0, math.inf))
        return torch.maximum(reach, 1e-3 * self.step)

    def on_grid(self, values: Tensor) -> Tensor:
        """The nearest points of the grids, within the bounds or not."""
        step = self.step.where(self.step > 0, 1)
        return torch.where(self.step > 0, self.origin + step * ((values - self.origin) / step).round(), values)

    def inward(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The outermost points of the grids between these ends, which may be infinite."""
        size = torch.maximum(*(end.detach().abs().nan_to_num(0, 0, 0) for end in (low, high))) + self.zero.abs()
        slack = (4 * torch.finfo(low.dtype).eps * size).clamp(1e-3 * self.step, 0.49 * self.step)
        return self.on_grid(low + self.step / 2 - slack), self.on_grid(high - self.step / 2 + slack)

    def holds_atoms(self) -> Tensor:
        """(variables, slots, rows): whether each atom is within bounds that vary by row."""
        atoms, reach = self.atoms[:, :, None], self.rounding(self.atoms.nan_to_num(0, 0, 0))[:, :, None]
        reach = reach.minimum(self.step.where(self.step > 0, math.inf)[:, :, None] / 4)
        return (atoms + reach >= self.low[:, None]) & (atoms - reach <= self.high[:, None]) & atoms.isfinite()

    def nearest(self, values: Tensor) -> Tensor:
        """The nearest values within the bounds and on the grids."""
        return self.on_grid(values).clamp(self.low, self.high)

    def atom_at(self, values: Tensor) -> Tensor:
        """For each value, 1 + the slot of the atom that it is, or else 0."""
        if not self.atoms.shape[1]:
            return torch.zeros_like(values, dtype=torch.long)
        middles = ((self.atoms[:, 1:] + self.atoms[:, :-1]) / 2).contiguous()
        slots = torch.searchsorted(middles, values.detach().to(middles.dtype).nan_to_num().contiguous())
        reach = torch.minimum(self.rounding(values), self.step.where(self.step > 0, math.inf) / 2)
        reach = reach.maximum(2 * torch.finfo(values.dtype).eps * (values.abs() + self.zero.abs()))
        return (slots + 1) * ((values - self.atoms.gather(1, slots)).abs() <= reach)

    def spans(self, values: Tensor) -> Tensor:
        """Whether each value is within the bounds and on the grid."""
        return (values - self.nearest(values)).abs() <= self.rounding(values)

    def measure(self, values: Tensor) -> Tensor:
        """For atoms and points of a grid: the ratio of the probability to exp(score)."""
        return torch.where(self.spans(values) & (self.step > 0), self.step, self.unit)

    def is_apart(self, values: Tensor) -> Tensor:
        """Whether each value is an atom that is on no grid."""
        return (self.atom_at(values) > 0) & ~(self.spans(values) & (self.step > 0))

    def exact(self, values: Tensor, atom: Tensor) -> Tensor:
        """Without their rounding: the `atom_at` that each value is known to be, or else the nearest other value."""
        return torch.where(atom > 0, pad(self.atoms, (1, 0)).gather(1, atom), self.nearest(values))

    def to(self, device: torch.device) -> "Domains":
        return Domains(*(each.to(device) for each in self))

    def contains(self, values: Tensor) -> Tensor:
        return self.spans(values) | (self.atom_at(values) > 0)
