r"""Numbers as they were recorded: any continuous family, on a `Domain`.

With the family's distribution function F and density f, and the probabilities :math:`\pi` of a hurdle,

.. math:: P(x) = \sum_a \pi_a [x = a] + \pi_0 \, (F(x + s/2) - F(x - s/2))

on a grid of step s, whose outermost cells take the tails. With no grid, the last term is the truncated density
:math:`\pi_0 f(x) / (F(high) - F(low))`. Children read the recorded value, so the likelihood of a row is exact.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.special import log_ndtr, ndtr, ndtri

from ..domain import ESCAPE, Domain, Domains
from ..randomness import normal, uniform
from .base import Batch, Factor, Given, Interval, Shape
from .mixture import inverse_log_ndtr
from .softmax import Softmax, draw_category


class Recorded(Factor):
    """Either all of its nodes have a grid, or none has. It has no `forward`, since torch has no such distribution."""

    log_escape: Tensor
    is_barred: Tensor | None = None
    """(nodes, 1 + atoms, rows): the outcomes of the hurdle that a rule forbids, in a view for those rows."""

    def __init__(self, shape: Shape, family: Callable[[Shape], Factor], domains: Sequence[Domain]) -> None:
        super().__init__(shape)
        self.base = family(replace(shape, levels=torch.zeros_like(shape.levels)))
        counts = torch.tensor([len(domain.point_masses) for domain in domains])
        self.hurdle = Softmax(replace(shape, levels=1 + counts)) if counts.any() else None
        self.has_grid, self.cost = domains[0].step is not None, 2 * self.base.cost + 32 * bool(counts.any())
        self.is_truncated = not self.has_grid and any(map(math.isfinite, (end for d in domains for end in d.ends)))
        for name, tensor in Domains.of(domains, "cpu")._asdict().items():
            self.register_buffer(name, tensor.to(torch.get_default_dtype()).clone())
        escapes = [[math.log(ESCAPE) if domain.is_inferred else -math.inf] for domain in domains]
        self.register_buffer("log_escape", torch.tensor(escapes), persistent=False)

    @property
    def domains(self) -> Domains:
        """In standardised units."""
        return Domains(*(getattr(self, name) for name in Domains._fields))

    def domains_given(self, given: Given) -> Domains:
        """With the bounds that hold in each row."""
        return self.domains

    def at(self, given: Given) -> "Recorded":
        """A factor with fixed bounds, which on these rows is this one."""
        return self

    def log_chances(self, scored: Given) -> Tensor:
        """(nodes, 1 + atoms, rows): of no atom, and of each. `scored` comes from the hurdle."""
        assert self.hurdle is not None
        chances = self.hurdle.log_probabilities(scored)
        return chances if self.is_barred is None else chances.masked_fill(self.is_barred, -math.inf).log_softmax(1)

    def set_domains(self, domains: Domains) -> None:
        for own, new in zip(self.domains, domains, strict=True):
            own.copy_(new)

    def log_prob(self, value: Tensor, given: Given) -> Tensor:
        return self.prepared_log_prob(*self.prepare(value, given))

    def prepare(self, value: Tensor, given: Given) -> tuple[Tensor, ...]:
        """What to add to the family's score and to an atom's, and then what the hurdle and the family need."""
        domains = self.domains
        is_inside = domains.spans(value.detach())
        log_step = domains.step.log() if self.has_grid else torch.zeros_like(domains.step)
        prepared = [torch.where(is_inside, 0, self.log_escape) - log_step]
        if self.hurdle is not None:
            atom = domains.atom_at(value)
            prepared += [
                torch.where(atom > 0, -domains.measure(value.detach()).log(), -math.inf),
                *self.hurdle.prepare(atom, given),
            ]
            # An atom on no grid has a probability, to which a density adds nothing.
            prepared[0] = prepared[0].masked_fill((atom > 0) & ~(is_inside & self.has_grid), -math.inf)
        if self.has_grid:
            return *prepared, *self.base.prepare_mass(self._cell(value, is_inside), given)
        if not self.is_truncated:
            return *prepared, *self.base.prepare(value, given)
        whole = self.base.prepare_mass(self._whole(value), given)
        return *prepared, *self.base.prepare(value, given), *whole, is_inside

    def prepared_log_prob(self, *prepared: Tensor) -> Tensor:
        offset, rest = prepared[0], prepared[1 if self.hurdle is None else 5 :]
        if self.has_grid:
            score = self.base.prepared_log_mass(*rest)
        elif self.is_truncated:
            cut = -1 - self.base.mass_parts
            score = self.base.prepared_log_prob(*rest[:cut]) - self.base.prepared_log_mass(*rest[cut:-1]) * rest[-1]
        else:
            score = self.base.prepared_log_prob(*rest)
        if self.hurdle is None:
            return score + offset
        atom_offset, atom, *scored = prepared[1:5]
        chances = self.log_chances(Given(*scored))
        elsewhere, at_atom = (
            chances[:, 0] + score + offset,
            chances.take_along_dim(atom[:, None], 1)[:, 0] + atom_offset,
        )
        # The gradient of logaddexp is NaN where both terms are impossible.
        return torch.where(atom > 0, elsewhere.logaddexp(at_atom.where(atom > 0, 0)), elsewhere)

    def without_atoms(self) -> "Recorded":
        """A view of the distribution given that the hurdle chose no atom."""
        view = self.view()
        view.hurdle = None
        return view

    def log_parts(self, value: Tensor, given: Given, is_fine: bool) -> Tensor:
        """For quadrature, given one row: the scores of some values apart from any atom, with the grid slid to each.

        The log-probabilities of the grid's two ends and of the atoms follow. `is_fine` neglects the width of a step.
        """
        domains, base = self.domains, self.base
        ends = torch.cat(domains[:2], 1).nan_to_num(0, 0, 0)
        if self.has_grid and not is_fine:
            half, never = (domains.step / 2).expand_as(value), torch.zeros_like(value, dtype=torch.bool)
            scores = base.prepared_log_mass(*base.prepare_mass(Interval(value, half, half, never, never), given))
            scores = scores - domains.step.log()
        else:
            scores = base.log_prob(value, given)
        if self.has_grid:
            cells = self._cell(ends, torch.ones_like(ends, dtype=torch.bool))
            ends = base.prepared_log_mass(*base.prepare_mass(cells, given))
        elif self.is_truncated:
            scores = scores - self._log_total(value[:, :1], given)
        if self.hurdle is None:
            return torch.cat([scores, ends], 1)
        chances = self.hurdle.log_probabilities(self.hurdle.scored(given))[:, :, 0]
        return torch.cat([torch.cat([scores, ends], 1) + chances[:, :1], chances[:, 1:]], 1)

    def _cell(self, value: Tensor, is_inside: Tensor) -> Interval:
        domains = self.domains
        value, half = torch.where(is_inside, domains.nearest(value.detach()), value), domains.step / 2
        is_first, is_last = is_inside & (value <= domains.low + half), is_inside & (value >= domains.high - half)
        return Interval(value, half.expand_as(value), half.expand_as(value), is_first, is_last)

    def _whole(self, like: Tensor) -> Interval:
        low, high = self.domains[:2]
        point = low.where(low.isfinite(), high).nan_to_num(0, 0, 0)
        above = (high - point).nan_to_num(0, 0, 0)
        fields = point, torch.zeros_like(point), above, low.isinf(), high.isinf()
        return Interval(*(field.expand_as(like) for field in fields))

    def sample(self, given: Given) -> Tensor:
        if self.is_truncated:
            with torch.no_grad():
                value = self._truncated(normal(given.inputs, *given.inputs.shape[::2]), given)
        else:
            value = self.domains.nearest(self.base.sample(given))
        if self.hurdle is None:
            return value
        atom = draw_category(self.log_chances(self.hurdle.scored(given)))[:, 0]
        return torch.where(atom > 0, pad(self.domains.atoms, (1, 0)).gather(1, atom), value)

    def _log_total(self, like: Tensor, given: Given) -> Tensor:
        """The family's probability of the bounds."""
        return self.base.prepared_log_mass(*self.base.prepare_mass(self._whole(like), given))

    def from_noise(self, noise: Tensor, given: Given) -> Tensor:
        if self.has_grid or self.hurdle is not None:
            raise NotImplementedError("a number with a grid or point masses is no differentiable map of noise")
        return self._truncated(noise, given)

    def to_noise(self, value: Tensor, given: Given) -> Tensor:
        """Where the value has a probability of its own, the normal score of the middle of that."""
        domains, below = self.domains, torch.zeros_like(value, dtype=torch.float64)
        if self.has_grid:
            cell = self._cell(value, domains.spans(value))
            low, high = (self.base.to_noise(edge, given).double() for edge in cell.edges)
            below = (ndtr(low) * ~cell.is_open_below + ndtr(high).where(~cell.is_open_above, 1)) / 2
        else:
            (low, high, sign), noise = self._noise_bounds(value, given), self.base.to_noise(value, given).double()
            top, bottom, at = log_ndtr(high), log_ndtr(low), log_ndtr(sign * noise)
            below = ((at - top).exp() - (bottom - top).exp()) / -(bottom - top).expm1()
            below = torch.where(sign > 0, below, 1 - below)
        if self.hurdle is not None:
            chances, atom = self.log_chances(self.hurdle.scored(given)).exp(), domains.atom_at(value)
            passed = (pad(domains.atoms, (1, 0))[:, :, None] < value[:, None]).to(chances)
            passed = passed.scatter(1, atom[:, None], 0.5)
            below = chances[:, 0] * below + (chances * passed)[:, 1:].sum(1)
        return ndtri(below.clamp(1e-16, 1 - 1e-16)).to(value.dtype)

    def _noise_bounds(self, like: Tensor, given: Given) -> tuple[Tensor, Tensor, Tensor]:
        """The family's noise at the bounds, times a sign that turns them to the lower tail, which keeps its digits."""
        whole = self._whole(like)
        low, high = (self.base.to_noise(edge, given).double() for edge in whole.edges)
        low, high = low.masked_fill(whole.is_open_below, -1e4), high.masked_fill(whole.is_open_above, 1e4)
        sign = torch.where(low + high > 0, -1.0, 1.0).to(low)
        return torch.minimum(sign * low, sign * high), torch.maximum(sign * low, sign * high), sign

    def _truncated(self, noise: Tensor, given: Given) -> Tensor:
        low, high, sign = self._noise_bounds(noise, given)
        point = sign * noise
        log_below = (log_ndtr(-point) + log_ndtr(low)).logaddexp(log_ndtr(point) + log_ndtr(high))
        inner = (sign * inverse_log_ndtr(log_below.clamp(max=-1e-16))).to(noise.dtype)
        return self.base.quantile(inner, given).clamp(*self.domains[:2])

    def start(self, batch: Batch) -> None:
        """The family starts on the rows that are at no atom, each spread over its cell of the grid."""
        value, given, _ = batch
        if self.hurdle is not None:
            atom = self.domains.atom_at(value)
            self.hurdle.start(Batch(atom.to(value), given))
            counts = (atom == 0).sum(1, keepdim=True)
            counts, size = counts.where(counts > 1, value.shape[1]), max(2, int(counts.max()))
            order = (atom > 0).byte().argsort(dim=1, stable=True)
            size = min(size, 2 * int(counts.min()) + 200)  # a node's repeats would pass for evidence
            chosen = order.gather(1, torch.arange(size, device=value.device) * counts // size)
            value, given = value.gather(1, chosen), Given(*(each.take_along_dim(chosen[:, None], 2) for each in given))
        self.base.start(Batch(value + self.domains.step * (uniform(value) - 0.5), given))


def continuous_part(factor: Factor) -> Factor:
    """The factor with no grid and no atoms, which is a smooth map of noise."""
    if not isinstance(factor, Recorded):
        return factor
    return factor.without_atoms() if factor.is_truncated else factor.base
