"""Any factor as a map of noise, cut to a range. These are methods for `Groups.apply`."""

import math

import torch
from torch import Tensor
from torch.special import log_ndtr

from ..factors.base import NARROW, OPEN, Factor, Given
from ..factors.mixture import inverse_log_ndtr
from ..factors.recorded import Recorded
from ..inference.states import IMPOSSIBLE


def categories(factor: Factor, given: Given) -> tuple[Tensor]:
    """The (nodes, levels, rows) log-probabilities."""
    return (factor(given).logits.mT.expand(-1, -1, given.codes.shape[2]),)


def listed(factor: Recorded, given: Given, points: Tensor) -> tuple[Tensor]:
    """The log-probabilities of (nodes, points, rows) values that lie on a grid or at atoms."""
    return (torch.stack([factor.log_prob(at, given) + factor.domains.measure(at).log() for at in points.unbind(1)], 1),)


def numbers(factor: Factor, given: Given, noise: Tensor, *ends: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The outcomes of a number, given that it lies between two `ends`, if there are any.

    Returns:
        The value that `noise` gives if the number is at no atom; the (nodes, 1 + atoms, rows) log-probabilities that
        it is between the ends and at no atom, or at each; and the values of those atoms.
    """
    try:
        value, log_mass = _quantile(factor, given, noise, *ends)
    except NotImplementedError:  # a user's factor need not have a distribution function
        value = factor.sample(given)
        log_mass = ((value >= ends[0]) & (value <= ends[1])).to(value).log() if ends else torch.zeros_like(value)
    if not isinstance(factor, Recorded) or factor.hurdle is None:
        return value, log_mass[:, None], value[:, None][:, :0]
    chances, atoms = factor.at(given).log_chances(factor.hurdle.scored(given)), factor.domains.atoms
    if ends:
        is_held = factor.domains._replace(low=ends[0], high=ends[1]).holds_atoms()
        chances = chances + torch.cat([log_mass[:, None], is_held.to(value).log()], 1)
    return value, chances, atoms[:, :, None].expand(-1, -1, value.shape[1])


def residuals(factor: Factor, given: Given, low: Tensor, high: Tensor) -> tuple[Tensor]:
    """The least noise that takes a number between its ends. Its log-probability is about -residual^2 / 2."""
    base, is_atom = factor, torch.zeros_like(low, dtype=torch.bool)
    if isinstance(factor, Recorded):
        base, is_atom = factor.base, (low == high) & (factor.domains.atom_at(low) > 0)
        low, high = _edges(factor, given, low, high)[2:] if factor.has_grid else (low, high)
    try:
        bottom = _noise(base, given, low)
        top = bottom if low.equal(high) else _noise(base, given, high)
    except NotImplementedError:
        return (torch.zeros_like(low),)
    return (torch.zeros_like(bottom).clamp(bottom, top).masked_fill(is_atom, 0).nan_to_num(0, 0, 0),)


def _quantile(factor: Factor, given: Given, noise: Tensor, *ends: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(factor, Recorded):
        if not ends:
            return factor.quantile(noise, given), torch.zeros_like(noise)
        value, log_mass = _truncated(factor, given, noise, ends[0], ends[1], ends[1] - ends[0])
        return _within(value, *ends), log_mass.masked_fill(ends[0] >= ends[1], IMPOSSIBLE)
    domains = factor.domains_given(given)
    if not (ends or factor.is_truncated):
        return domains.nearest(factor.base.quantile(noise, given)), torch.zeros_like(noise)
    whole = domains.low.expand_as(noise), domains.high.expand_as(noise)
    least, most, *edges = _edges(factor, given, *(ends or whole))
    width = edges[1] - edges[0]
    if factor.has_grid:  # a whole number of steps, however far below rounding those are
        width = (width / domains.step).round().clamp(min=1) * domains.step
    value, log_mass = _truncated(factor.base, given, noise, edges[0], edges[1], width)
    if factor.is_truncated:
        log_mass = log_mass - _log_mass(*_reflected(factor.base, given, *whole)[:2]) if ends else 0 * log_mass
    is_empty = least > most + domains.step / 2 if factor.has_grid else (least >= most) & (domains.low < domains.high)
    value = _within(domains.on_grid(value), least, most).clamp(domains.low, domains.high)
    return value, log_mass.to(value).masked_fill(is_empty, IMPOSSIBLE)


def _within(value: Tensor, *ends: Tensor) -> Tensor:
    """It mends only rounding, so the gradient passes."""
    return value.detach().clamp(*(end.detach() for end in ends)) + (value - value.detach()).nan_to_num(0)


def _edges(factor: Recorded, given: Given, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The least and the greatest value between two ends, and the stretch of the family that they stand for."""
    domains = factor.domains_given(given)
    least, most = low.maximum(domains.low), high.minimum(domains.high)
    if not factor.has_grid:
        return least, most, least, most
    (least, most), half = domains.inward(least, most), domains.step / 2
    bottom = (least - half).masked_fill(least <= domains.low + half, -math.inf)  # the outermost cells take the tails
    return least, most, bottom, (most + half).masked_fill(most >= domains.high - half, math.inf)


def _noise(factor: Factor, given: Given, edge: Tensor) -> Tensor:
    is_open, infinity = edge.isinf(), OPEN * edge.detach().sign()
    return infinity if is_open.all() else infinity.where(is_open, factor.to_noise(edge.masked_fill(is_open, 0), given))


def _reflected(factor: Factor, given: Given, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """log Phi at the noise of two edges, times a sign that turns them to the lower tail, which keeps its digits."""
    low, high = (_noise(factor, given, edge).double() for edge in (low, high))
    sign = torch.where(low + high > 0, -1.0, 1.0).to(low)
    return log_ndtr(torch.minimum(sign * low, sign * high)), log_ndtr(torch.maximum(sign * low, sign * high)), sign


def _log_mass(bottom: Tensor, top: Tensor) -> Tensor:
    return top + (-(bottom - top).clamp(max=-1e-30).expm1()).log()


def _truncated(
    factor: Factor, given: Given, noise: Tensor, low: Tensor, high: Tensor, width: Tensor
) -> tuple[Tensor, Tensor]:
    bottom, top, sign = _reflected(factor, given, low, high)
    log_below = (log_ndtr(-sign * noise) + bottom).logaddexp(log_ndtr(sign * noise) + top)
    inner = (sign * inverse_log_ndtr(log_below.clamp(max=-1e-16))).to(noise.dtype)
    value, log_mass = factor.quantile(inner, given), _log_mass(bottom, top).to(noise.dtype)
    if (is_narrow := (top - bottom < NARROW) & width.isfinite()).any():  # the difference has lost its digits
        width = width.where(is_narrow, 1).clamp(min=1e-30)
        middle = low.where(is_narrow, 0) + width / 2
        log_mass = log_mass.where(~is_narrow, factor.log_prob(middle, given) + width.log())
    return value, log_mass
