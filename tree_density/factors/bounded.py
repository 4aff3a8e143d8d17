"""Numbers that obey rules: their bounds are linear functions of their parents."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..devices import exact_product
from ..domain import ESCAPE, Domain, Domains
from ..rules import Rule
from .base import Batch, Expectation, Factor, Given, Shape
from .periodic import Periodic
from .recorded import Recorded

_LOG_ESCAPE = math.log(ESCAPE)


class Limits(nn.Module):
    """Each node's rules, as weights on its continuous parents. The last weight is a constant."""

    weights: Tensor
    """(nodes, rules, slots + 1), in standardised units."""
    sides: Tensor
    """(nodes, rules, 1): 1 for a lower bound, -1 for an upper one, and 0 in an empty place."""

    def __init__(self, rules: Sequence[Sequence[Rule]], parents: Sequence[Sequence[int]]) -> None:
        super().__init__()
        weights = torch.zeros(len(rules), max(map(len, rules)), len(parents[0]) + 1, dtype=torch.float64)
        sides = torch.zeros(*weights.shape[:2], 1)
        for node, (own, slots) in enumerate(zip(rules, parents, strict=True)):
            for place, rule in enumerate(own):
                weight, row = rule.terms[-1][1], [*(rule.coefficients.get(slot, 0) for slot in slots), rule.constant]
                weights[node, place], sides[node, place] = weights.new_tensor(row) / -weight, math.copysign(1, weight)
        self.recorded = weights
        self.register_buffer("weights", weights.to(sides.dtype, copy=True))
        self.register_buffer("sides", sides)

    def set_units(self, loc: Tensor, scale: Tensor) -> None:
        """From (nodes, slots + 1) tensors: those of each node's continuous parents, and last its own."""
        loc, scale, weights = loc.double()[:, None], scale.double()[:, None], self.recorded.to(loc.device)
        constant = weights[..., -1:] + (weights * loc)[..., :-1].sum(2, keepdim=True) - loc[..., -1:]
        self.weights.copy_(torch.cat([(weights * scale)[..., :-1], constant], 2) / scale[..., -1:])

    def forward(self, given: Given) -> Tensor:
        """The (nodes, rules, rows) bounds."""
        slots = self.weights.shape[2] - 1
        inputs = given.inputs[:, :slots].to(self.weights.dtype)
        return exact_product(self.weights[..., :slots], inputs) + self.weights[..., slots:]


class Bounded(Recorded):
    """A `Recorded` factor whose ends move with its parents. An atom beyond them has no probability."""

    def __init__(
        self, shape: Shape, family: Callable[[Shape], Factor], domains: Sequence[Domain], limits: Limits
    ) -> None:
        super().__init__(shape, family, domains)
        self.limits, self.is_truncated = limits, not self.has_grid

    def domains_given(self, given: Given) -> Domains:
        domains, bounds, sides = self.domains, self.limits(given), self.limits.sides
        low, high = bounds.where(sides > 0, -math.inf).amax(1), bounds.where(sides < 0, math.inf).amin(1)
        low, high = domains.inward(low, high)
        if self.has_grid and isinstance(self.base, Periodic):
            first, last = self.base.opened(low, high, domains.step)
            is_open = first.maximum(domains.low) <= last.minimum(domains.high) + domains.step / 2
            low, high = first.where(is_open, low), last.where(is_open, high)
        # A parent that is outside its own domain can leave no room, and then the domain prevails.
        low = low.clamp(domains.low, domains.high)
        return domains._replace(low=low, high=high.clamp(low, domains.high))

    def at(self, given: Given) -> Recorded:
        domains = self.domains_given(given)
        view = self.view({"low": domains.low, "high": domains.high})
        view.__class__ = Recorded  # type: ignore[assignment]
        if self.hurdle is not None:
            is_barred = ~domains.holds_atoms()
            is_full = (domains.low >= domains.high) & ~is_barred.all(1) & (not self.has_grid)
            view.is_barred = torch.cat([is_full[:, None], is_barred], 1)
        return view

    def prepare(self, value: Tensor, given: Given) -> tuple[Tensor, ...]:
        """That of `Recorded`, then which cells have one value left and no grid, and which atoms are barred."""
        view, is_allowed = self.at(given), self.domains.contains(value.detach())
        view._buffers["log_escape"] = self.log_escape.where(~is_allowed, _LOG_ESCAPE).to(value.dtype)
        is_point = (view.domains.low >= view.domains.high) & (not self.has_grid)
        is_met = is_point & view.domains.spans(value.detach())
        view._buffers["high"] = view.domains.high + is_point
        offset, *rest = view.prepare(value, given)
        point = torch.where(is_met, -self.domains.unit.log(), math.nan)
        if view.is_barred is None:
            return offset.where(is_met | ~is_point, _LOG_ESCAPE), *rest, point, is_point[:, None]
        # A barred atom, or a value with no room, is scored as an escape from the whole hurdle.
        is_out = view.is_barred.take_along_dim(self.domains.atom_at(value)[:, None], 1)[:, 0]
        point = point.where(~is_out, _LOG_ESCAPE)
        return offset.where(is_met | ~is_point, _LOG_ESCAPE), *rest, point, view.is_barred

    def prepared_log_prob(self, *prepared: Tensor) -> Tensor:
        *rest, point, is_barred = prepared
        view = self.view()
        view.is_barred = is_barred & point.isnan()[:, None]  # so that no gradient meets an infinity
        return torch.where(point.isnan(), Recorded.prepared_log_prob(view, *rest), point)

    def sample(self, given: Given) -> Tensor:
        return self.at(given).sample(given)

    def from_noise(self, noise: Tensor, given: Given) -> Tensor:
        return self.at(given).from_noise(noise, given)

    def to_noise(self, value: Tensor, given: Given) -> Tensor:
        return self.at(given).to_noise(value, given)


class _Point(Factor):
    """The limit of a family whose spread goes to 0."""

    cost = 4

    def __init__(self, limits: Limits) -> None:
        nn.Module.__init__(self)
        self.limits = limits

    def from_noise(self, noise: Tensor, given: Given) -> Tensor:
        return self.limits(given)[:, 0].expand_as(noise)

    def to_noise(self, value: Tensor, given: Given) -> Tensor:
        return torch.zeros_like(value)


class Determined(Recorded):
    """Nodes that an identity gives. That value has probability 1, and a Cauchy density spreads the escape."""

    base: _Point

    def __init__(self, shape: Shape, domains: Sequence[Domain], limits: Limits) -> None:
        super().__init__(shape, lambda _: _Point(limits), [domain.plain for domain in domains])
        self.is_truncated = False

    @property
    def has_closed_form(self) -> bool:
        return True

    def maximise(self, expect: Expectation, smoothing: float | None) -> None:
        """There is nothing to fit."""

    def start(self, batch: Batch) -> None:
        """Nor to start."""

    def domains_given(self, given: Given) -> Domains:
        value = self.sample(given)
        return self.domains._replace(low=value, high=value)

    def sample(self, given: Given) -> Tensor:
        return self.domains.on_grid(self.base.limits(given)[:, 0])

    def from_noise(self, noise: Tensor, given: Given) -> Tensor:
        return self.base.from_noise(noise, given)

    def to_noise(self, value: Tensor, given: Given) -> Tensor:
        return self.base.to_noise(value, given)

    def prepare(self, value: Tensor, given: Given) -> tuple[Tensor, ...]:
        domains, weights = self.domains, self.base.limits.weights.abs()
        miss = value - self.sample(given)
        size = (weights[..., :-1] @ given.inputs[:, : weights.shape[2] - 1].abs() + weights[..., -1:])[:, 0]
        is_met = miss.abs() <= (domains.step / 2 if self.has_grid else 4 * domains.rounding(size + value.abs()))
        measure = domains.step if self.has_grid else domains.unit
        score = torch.where(is_met, -measure.log(), _LOG_ESCAPE - math.log(math.pi) - miss.square().log1p())
        return (score + torch.where(domains.spans(value.detach()), 0, self.log_escape),)

    def prepared_log_prob(self, *prepared: Tensor) -> Tensor:
        return prepared[0]
