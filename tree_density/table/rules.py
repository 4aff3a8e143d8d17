"""A table's rules, declared or found: bound to its columns, checked on its rows, and handed to the core."""

import contextlib
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..domain import Domain, Domains
from ..evaluation.propagation import Propagation
from ..rules import MAX_RULES, Rule, as_bounds
from ..tensors import per_chunk, spans
from .calendars import DAY
from .columns import Column, Number
from .cycles import nearest_open
from .kinds import listed
from .rule_text import Comparison, parse


class Stated(NamedTuple):
    text: str
    is_found: bool = False


def declared(rules: Any, names: Sequence[Hashable]) -> list[Stated]:
    """`rules=`, once every rule can be read, and names only columns."""
    texts = [] if rules is None else [*rules] if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f'rules must be a list of texts such as "taken <= seats", not {rules!r}')
    if len(texts) > MAX_RULES:
        raise ValueError(f"there are {len(texts):,} rules, and the limit is {MAX_RULES:,}")
    known = {*map(str, names)}
    for text in texts:
        if strays := sorted(named([Stated(text)]) - known):
            raise ValueError(f'the rule "{text}" names "{strays[0]}", but the columns are {listed(names)}')
    return [Stated(text) for text in dict.fromkeys(texts)]


def named(rules: Iterable[Stated]) -> set[str]:
    return {name for rule in rules for each in parse(rule.text) for name in each.form if name is not None}


class Rules:
    """Its methods take the core's (rows, columns) values."""

    def __init__(self, stated: Iterable[Stated], columns: Sequence[Column]) -> None:
        self.stated, self.columns = list(stated), columns
        self.numbers = {place: column for place, column in enumerate(columns) if isinstance(column, Number)}
        places = {str(column.name): place for place, column in self.numbers.items()}
        for rule in self.stated:
            if strays := sorted(named([rule]) - places.keys()):
                raise ValueError(f'the rule "{rule.text}" names "{strays[0]}", which is not modelled as a number')
        self.linear = {rule: [self._bound(each, places) for each in parse(rule.text)] for rule in self.stated}
        """In the columns' own units."""

    def _bound(self, comparison: Comparison, places: dict[str, int]) -> Rule:
        """A rule counts time in days, and a column in seconds."""
        weights = {places[name]: weight for name, weight in comparison.form.items() if name is not None}
        unit = DAY if any(self.numbers[place].is_time for place in weights) else 1
        terms = [(place, weight * (1 if self.numbers[place].is_time else unit)) for place, weight in weights.items()]
        if not comparison.is_identity and all(self.numbers[place].is_time for place in weights):
            terms.sort(key=lambda term: term[1] > 0)  # the later of two times is drawn from the earlier
        rule = Rule(tuple(terms), unit * comparison.form.get(None, 0), comparison.is_identity)
        steps = [abs(weight) * (self.numbers[place].domain.step or 0) for place, weight in terms]
        if not (comparison.is_strict and (step := min(steps))):
            return rule
        # On grids the sum moves in steps, so to be positive it must reach the first step above 0.
        origin = rule.constant + sum(weight * self.numbers[place].domain.anchor for place, weight in terms)
        is_nested = all(abs(math.remainder(each / step, 1)) < 1e-9 for each in steps)
        margin = origin - step * math.ceil(origin / step - 1e-6) + step if is_nested else step / 100
        return replace(rule, constant=rule.constant - margin)

    def members(self, identities_only: bool = False) -> set[int]:
        rules = (rule for rules in self.linear.values() for rule in rules)
        return {place for rule in rules if rule.is_identity or not identities_only for place in rule.coefficients}

    def in_core_units(self) -> list[Rule]:
        def converted(rule: Rule) -> Rule:
            terms = tuple((place, weight * self.numbers[place].units.unit) for place, weight in rule.terms)
            shift = math.fsum(weight * self.numbers[place].units.centre for place, weight in rule.terms)
            return Rule(terms, rule.constant + shift, rule.is_identity)

        return [converted(rule) for rules in self.linear.values() for rule in rules]

    def _propagation(self, stated: Iterable[Stated], with_inferred: bool = False) -> Propagation:
        """Bounds that were only inferred can be broken, so by default they are left out."""
        domains, units = [Domain()] * len(self.columns), torch.tensor([[0.0], [1.0]], device="cpu").double()
        units = units.repeat(1, len(domains))
        for place in self.members():
            domain, own = self.numbers[place].domain, self.numbers[place].units
            units[0, place], units[1, place] = own.centre, own.unit
            is_kept = with_inferred or not domain.is_inferred
            domains[place] = domain if is_kept else Domain(step=domain.step, origin=domain.anchor)
        rules = [rule for each in stated for rule in self.linear[each]]
        return Propagation(rules, Domains.of(domains, "cpu").standardised(*units), *units)

    def _breaks(self, stated: Sequence[Stated], values: Any) -> np.ndarray:
        """(rows,): whether each breaks these rules. `values` may be on disk."""
        if not stated or not len(values):
            return np.zeros(len(values), bool)
        propagation = self._propagation(stated)
        chunks = spans(len(values), per_chunk(len(self.columns) + 4 * len(stated), torch.device("cpu")))
        rows = (
            values[span] if torch.is_tensor(values) else torch.from_numpy(np.array(values[span])) for span in chunks
        )
        return torch.cat([propagation.is_broken(chunk.T) for chunk in rows]).numpy()

    def breaks_declared(self, values: Any) -> np.ndarray:
        return self._breaks([rule for rule in self.stated if not rule.is_found], values)

    def check(self, values: Any, name: str, numbers: np.ndarray | None = None) -> None:
        """Raise an error that names the first row that breaks a declared rule. `numbers` are those of the rows."""
        if not (is_broken := self.breaks_declared(values)).any():
            return
        row, rules = int(is_broken.argmax()), [rule for rule in self.stated if not rule.is_found]
        rules = [rule for rule in rules if self._breaks([rule], values[row : row + 1])[0]][:1] or rules
        places = sorted({place for each in rules for rule in self.linear[each] for place in rule.coefficients})
        cells = [(self.numbers[place], float(values[row, place])) for place in places]
        shown = ", ".join(f"{column.name} is {column.shown(cell)}" for column, cell in cells if not math.isnan(cell))
        subject = name.format(row=row if numbers is None else numbers[row])
        raise ValueError(
            f"{subject} breaks the rule{'s' * (len(rules) > 1)} {listed([r.text for r in rules])}: {shown}"
        )

    def confirmed(self, values: Any) -> "Rules":
        """Without the found rules that some row breaks, that declared ones repeat, or that the core cannot hold."""
        own = [rule for rule in self.stated if not rule.is_found]
        covered = [set(rule.coefficients) for each in own for rule in self.linear[each]]
        domains = {place: column.domain for place, column in self.numbers.items()}

        def is_sound(found: Stated) -> bool:
            (rule,) = self.linear[found]
            is_new = not any(rule.coefficients.keys() <= places for places in covered)
            has_grid = not rule.is_identity or any(rule.fits(place, domains) for place in rule.coefficients)
            return is_new and has_grid and not self._breaks([found], values).any()

        kept = [rule for rule in self.stated if rule.is_found and is_sound(rule)]
        while kept:
            with contextlib.suppress(ValueError):
                as_bounds([rule for each in own + kept for rule in self.linear[each]], domains)
                break
            kept = kept[: len(kept) * 3 // 4]
        return Rules(own + kept, self.columns)

    def make_room(self, has_missing: Sequence[bool]) -> None:
        """Widen the inferred bounds of columns with missing cells, until an order leaves them a value in every row.

        If no one had a first child before 14, `first <= age` would otherwise rule out every child.
        """
        orders = [rule for own in self.linear.values() for rule in own if len(rule.terms) == 2 and not rule.is_identity]
        pairs = [(rule, rule.terms[own], rule.terms[1 - own]) for rule in orders for own in (0, 1)]
        for _ in self.members():  # a change can travel along a chain of orders
            for rule, (place, weight), (other, other_weight) in pairs:
                domain, side = self.numbers[place].domain, other_weight < 0
                if not (has_missing[place] and domain.is_inferred):
                    continue
                worst, extremes = self.numbers[other].domain.ends[side], self.numbers[other].extremes
                worst = extremes[side] if extremes and math.isinf(worst) else worst
                end, sign = domain.ends[weight > 0], math.copysign(1, weight)
                if 0 < (gap := sign * (-(rule.constant + other_weight * worst) / weight - end)) < math.inf:
                    end += sign * (math.ceil(gap / domain.step - 1e-9) * domain.step if domain.step else gap)
                    self.numbers[place].domain = replace(domain, high=end) if weight > 0 else replace(domain, low=end)

    def solved(self, values: Tensor) -> Tensor:
        """With the missing cells that an identity gives."""
        if not self.members(identities_only=True) or not values.isnan().any():
            return values
        return self._propagation(self.stated).solved(values.T).T

    def rounded(self, values: Tensor, means: Tensor, order: Sequence[int]) -> Tensor:
        """The `means` of the missing cells, rounded to values that the grids, the cycles and the rules allow."""
        means = means.cpu()
        for place, column in self.numbers.items():
            if column.domain.has_gaps:
                moved = nearest_open(column.units.domain(column.domain), means[:, place].numpy())
                means[:, place] = torch.from_numpy(moved).where(values[:, place].isnan(), means[:, place])
        open_ = {place for place in self.members() if values[:, place].isnan().any()}
        if not (places := [place for place in order if place in open_]):
            return means
        propagation = self._propagation(self.stated, with_inferred=True)
        return propagation.nearest(values.T, means.T, places).T
