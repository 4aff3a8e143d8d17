"""What rules say of the missing cells of a row: identities solved, and ranges narrowed."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..domain import Domains
from ..rules import Rule

_ROUNDING = 1e-15
_NARROWINGS = 3  # each carries a bound one step along a chain of orders


class Propagation:
    """Its methods take the (variables, rows) ends of each cell's range, which are equal where the cell is known.

    Args:
        domains: Of every variable, in the units of the cells, which are (x - loc) / scale.
        periodic: The variables that have a cycle.
    """

    def __init__(
        self, rules: Sequence[Rule], domains: Domains, loc: Tensor, scale: Tensor, periodic: Sequence[int] = ()
    ) -> None:
        rules = [*rules, *_differences([rule for rule in rules if rule.is_identity])]
        nodes = sorted({node for rule in rules for node in rule.coefficients})
        self.nodes = torch.tensor(nodes, dtype=torch.long, device=loc.device)
        self.members = torch.zeros_like(loc, dtype=torch.bool)
        """(variables,): those whose conditionals have jumps, or no density."""
        self.members[[*nodes, *periodic]] = True
        self.domains = domains.select(self.nodes)

        # Each rule is padded with terms of no weight, and an identity is also taken with its signs reversed.
        width, place = max((len(rule.terms) for rule in rules), default=1), {node: i for i, node in enumerate(nodes)}
        table = [
            [(place[node], sign * weight, sign * rule.constant, rule.is_identity) for node, weight in rule.terms]
            + [(0, 0, 0, 0)] * (width - len(rule.terms))
            for rule in rules
            for sign in (1, -1)[: 1 + rule.is_identity]
        ]
        fields = torch.tensor(table, dtype=torch.float64, device=loc.device).view(-1, width, 4).split(1, 2)
        self.places, self.is_identity = fields[0][:, :, 0].long(), fields[3][:, :1] > 0
        loc, scale = (each.double()[self.nodes][self.places, None] for each in (loc, scale))
        self.weights, self.constants = fields[1] * scale, fields[2][:, :1] + (fields[1] * loc).sum(1, keepdim=True)

    def tightened(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The narrowed ends, and for each cell that is newly known, the log-measure to add to its score.

        A range that the rules would leave empty stays as it was, since every rule has an escape.
        """
        if not len(self.nodes):
            return low, high, torch.zeros_like(low)
        before, domains = (low[self.nodes].double(), high[self.nodes].double()), self.domains
        *solved, log_measure = self._solved(*before)
        least, most = self._narrowed(*solved)
        is_kept = (least > most) | (solved[0] == solved[1]) | ((least == most) & (domains.step == 0))
        least, most = solved[0].where(is_kept, least), solved[1].where(is_kept, most)
        log_measure = torch.where(domains.step > 0, domains.step.log(), log_measure)
        reach = domains.rounding(least)
        log_measure = log_measure.masked_fill((least < before[0] - reach) | (most > before[1] + reach), -math.inf)
        log_measure = log_measure.where((least == most) & (before[0] != before[1]), 0)
        fields = (low, least), (high, most), (torch.zeros_like(low), log_measure)
        return tuple(whole.index_copy(0, self.nodes, part.to(whole.dtype)) for whole, part in fields)  # type: ignore[return-value]

    def solved(self, values: Tensor) -> Tensor:
        """(variables, rows) values, with each NaN filled that an identity gives."""
        cells = values[self.nodes].double()
        low, high, _ = self._solved(*ranges(cells))
        return values.index_copy(0, self.nodes, low.where(low == high, cells).to(values.dtype))

    def nearest(self, values: Tensor, targets: Tensor, order: Sequence[int]) -> Tensor:
        """`targets`, with each variable of `order` in turn moved to the nearest value that is left to it."""
        (low, high), places, targets = ranges(values), self.nodes.tolist(), targets.clone()
        for node in order:
            low, high, _ = self.tightened(low, high)
            point = self.domains.select(self.nodes.new_tensor([places.index(node)])).on_grid(targets[None, node])
            targets[node] = low[node] = high[node] = point[0].clamp(low[node], high[node])
        return targets

    def is_broken(self, values: Tensor) -> Tensor:
        """(rows,): whether no values of the NaN cells can satisfy the rules."""
        cells = values[self.nodes].double()
        if not cells.isnan().any():
            return self._is_short(cells, cells)
        low, high = self._narrowed(*self._solved(*ranges(cells))[:2])
        is_outside = cells.isnan() & (low == high) & ~self.domains.spans(low)
        return self._is_short(low, high) | (is_outside | (low > high + self.domains.rounding(low) / 2)).any(0)

    def _is_short(self, low: Tensor, high: Tensor) -> Tensor:
        terms, domains = self._largest(low, high), self.domains
        size = low.nan_to_num(0, 0, 0)
        # Sums may have been stored in float32, while rounding never reverses an order.
        exact = _ROUNDING * (size.abs() + domains.zero.abs())
        slack = torch.where(self.is_identity, 2 * domains.rounding(size)[self.places], exact[self.places])
        slack = slack.where(domains.step[self.places] == 0, 1e-3 * domains.step[self.places])
        return ((terms + slack * self.weights.abs()).sum(1) + self.constants[:, 0] < 0).any(0)

    def _largest(self, low: Tensor, high: Tensor) -> Tensor:
        """(rules, terms, rows): the most that each term can be."""
        ends = torch.where(self.weights > 0, high[self.places], low[self.places])
        return (self.weights * ends).where(self.weights != 0, 0)

    def _extreme(self, terms: Tensor, like: Tensor, empty: float, reduce: str) -> Tensor:
        """Over all the terms of each variable."""
        places = self.places.view(-1, 1).expand(-1, like.shape[1])
        return torch.full_like(like, empty).scatter_reduce(0, places, terms.flatten(0, 1), reduce)

    def _solved(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_measure = torch.zeros_like(low)
        while True:
            is_open = (low != high)[self.places] & (self.weights != 0)
            is_last = is_open & (is_open.sum(1, keepdim=True) == 1) & self.is_identity
            if not is_last.any():
                return low, high, log_measure
            rest = self._largest(low, high).masked_fill(is_open, 0).sum(1, keepdim=True) + self.constants
            values, measures = (
                self._extreme(terms.where(is_last, -math.inf), low, -math.inf, "amax")
                for terms in (-rest / self.weights, -self.weights.abs().log().expand_as(is_last))
            )
            is_new, values = measures > -math.inf, values.nan_to_num(0)
            values = self.domains.on_grid(values).where(self.domains.spans(values), values)
            low, high = values.where(is_new, low), values.where(is_new, high)
            log_measure = measures.where(is_new, log_measure)

    def _narrowed(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Interval propagation: each term must make up for the most that the others can be."""
        is_open, domains = low != high, self.domains
        low, high = low.maximum(domains.low).where(is_open, low), high.minimum(domains.high).where(is_open, high)
        for _ in range(_NARROWINGS):
            terms = self._largest(low, high)
            is_infinite, terms = terms.isinf(), terms.nan_to_num(0, 0, 0)
            bounds = (terms - terms.sum(1, keepdim=True) - self.constants) / self.weights
            is_usable = is_infinite.sum(1, keepdim=True) == is_infinite
            least = self._extreme(bounds.where(is_usable & (self.weights > 0), -math.inf), low, -math.inf, "amax")
            most = self._extreme(bounds.where(is_usable & (self.weights < 0), math.inf), low, math.inf, "amin")
            least, most = domains.inward(low.maximum(least), high.minimum(most))
            low, high = least.where(is_open, low), most.where(is_open, high)
        return low, high


def ranges(values: Tensor) -> tuple[Tensor, Tensor]:
    """The ends of cells that are known, or else NaN."""
    return values.masked_fill(values.isnan(), -math.inf), values.masked_fill(values.isnan(), math.inf)


def _differences(identities: Sequence[Rule]) -> list[Rule]:
    """Two identities can give two unknowns that neither gives alone, as a sum and a difference do."""
    pairs = ((a, b, a.coefficients.keys() & b.coefficients) for a, b in itertools.combinations(identities, 2))
    return [rule for a, b, shared in pairs if len(shared) > 1 and (rule := a.without(max(shared), b)).terms]
