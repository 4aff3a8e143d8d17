r"""Each group's proposal, which starts as the factors themselves and learns from its own draws.

A number is a map :math:`x_i = T_i(\epsilon_i, x_{pa(i)})` of standard normal noise, so a group's numbers get a
Gaussian over their noise, with its tails stretched. That follows any skew, grid, bound or sharp link among them.
A choice, of a level or of an atom, gets its factor times a tilt: :math:`q(k) \propto f_i(k \mid x_{pa(i)}) \lambda_k`.

A few defensive draws come from the starting proposal. By the power heuristic (Veach and Guibas, 1995), one of the
:math:`n_s` draws of source s has the weight :math:`p \, n_s q_s / \sum_t (n_t q_t)^2`.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..inference.sobol import shifted_points
from ..inference.states import IMPOSSIBLE
from . import conditionals
from .groups import Cells, Groups, Values, log_prob, ranks

BLOCKS = 8
"""Each source's points fall into so many runs, whose scatter gives the error."""
_NEAREST = 6
"""For each effective draw, how many a linearisation uses, beyond two for each slope."""
_EXPLORED = 0.75
"""The share of a defensive choice that ignores its factor, so that a rare level which the evidence needs is found."""


class _Choices(NamedTuple):
    cells: Tensor
    chances: Tensor
    """(cells, outcomes, draws), under the tilts."""
    picks: Tensor


@dataclass(eq=False)
class Draws:
    """Some groups' draws, as (cells, draws) values and (groups, draws) weights that add up to the evidence."""

    groups: Groups
    drawn: Values
    log_weights: Tensor
    noise: Tensor | None = None
    """Of each cell. There is none if the draws are an enumeration."""
    ends: Tensor | None = None
    """(2, cells, draws): the range in which each number was drawn, if any had one."""
    adapted: int = 0
    """How many draws come before the defensive ones."""
    choices: tuple[_Choices, ...] = ()

    @cached_property
    def weights(self) -> Tensor:
        return self.log_weights.softmax(1).to(self.drawn.values.dtype)

    @cached_property
    def is_possible(self) -> Tensor:
        return self.log_weights.amax(1) > IMPOSSIBLE / 2

    @cached_property
    def effective(self) -> Tensor:
        """Kish's effective sample size."""
        return self.weights.square().sum(1).reciprocal().where(self.is_possible, 1)

    @cached_property
    def blocks(self) -> Tensor:
        sizes = self.adapted, self.log_weights.shape[1] - self.adapted
        return torch.cat([torch.arange(size, device=self.weights.device) * BLOCKS // max(size, 1) for size in sizes])

    def by_block(self, terms: Tensor) -> Tensor:
        return terms @ (self.blocks[:, None] == torch.arange(BLOCKS, device=terms.device)).to(terms.dtype)

    def select(self, chosen: Tensor) -> "Draws":
        """The groups in a mask, without their choices."""
        if chosen.all():
            return self
        kept = chosen[self.groups.cells.groups]
        values, scores, noise = (None if each is None else each[kept] for each in (*self.drawn, self.noise))
        ends, drawn = None if self.ends is None else self.ends[:, kept], Values(values, scores)  # type: ignore[arg-type]
        return Draws(self.groups.select(chosen), drawn, self.log_weights[chosen], noise, ends, self.adapted)


class Proposal:
    """For some `groups`, of which it can draw any selection.

    Args:
        widest: The most numbers of one group whose noise is adapted.
        hints: (rows, components): a first tilt for a mixture's hidden component.
    """

    def __init__(self, groups: Groups, widest: int, hints: Tensor | None) -> None:
        network, (nodes, rows, owners), like = groups.network, groups.cells, groups.known.values
        outcomes, is_number = groups.outcomes, groups.is_spread
        self.slot = ranks(owners, is_number & groups.is_steered)
        self.is_adapted = is_number & groups.is_steered & (self.slot < widest)
        self.sizes = groups.total(self.is_adapted.long())
        width = max(1, int(self.sizes.max()))
        self.mean = like.new_zeros(len(groups), width, 1)
        self.root = torch.eye(width).to(like).repeat(len(groups), 1, 1)

        is_tilted = (outcomes > 1) & groups.is_steered
        self.explored = (_EXPLORED * is_tilted * (2 / groups.total(is_tilted.long())[owners]).clamp(max=1)).to(like)
        self.hints = like.new_zeros(len(nodes), int(outcomes.max()))
        if hints is not None:
            is_component = nodes == len(network.levels) - 1
            self.hints[is_component, : hints.shape[1]], self.explored[is_component] = hints[rows[is_component]], 0
        self.tilts = self.hints.clone()

        # The first coordinates of Sobol' points are the most even, so they go to the cells that move the weights.
        needs = (outcomes > 1).long() + is_number
        first, later = needs * groups.is_steered, needs * ~groups.is_steered
        start = torch.where(groups.is_steered, ranks(owners, first), groups.total(first)[owners] + ranks(owners, later))
        self.coordinates, self.dimensions = torch.stack([start, start + needs - 1]), int((start + needs).max())

    def draw(self, groups: Groups, adapted: int, defensive: int) -> Draws:
        """So many draws of each source."""
        (nodes, _, owners), ids, like = groups.cells, groups.cell_ids, groups.known.values

        def points(coordinates: Tensor) -> Tensor:
            counts = filter(None, (adapted, defensive))
            return torch.cat([shifted_points(coordinates, count, self.dimensions) for count in counts], 1).to(like)

        noise = (2 * points(self.coordinates[1, ids]) - 1).erfinv_().mul_(2**0.5)
        at = owners[self.is_adapted[ids]], self.slot[ids][self.is_adapted[ids]]
        steered, log_densities = self._steered(groups, self._padded(groups, noise), adapted)
        noise[self.is_adapted[ids]] = steered[at]
        log_sources, is_unused = log_densities.sum(2).double(), torch.zeros_like(noise, dtype=torch.bool)
        log_target, values, choices = log_sources[1].clone(), torch.full_like(noise, torch.nan), []
        drawn = Values(values, None if groups.known.scores is None else torch.zeros_like(values))
        ends = groups.ends.expand(-1, -1, values.shape[1]).clone() if groups.has_ends.any() else None

        kinds = 3 * groups.network.depth[nodes] + groups.kinds[nodes]
        for run in groups.runs(groups.cells, kinds):
            cells = groups.cells.select(run)
            own_ends = None if ends is None or not groups.has_ends[run.start] else ends[:, run]
            outcomes, chances, is_solved = _outcomes(groups, run, drawn, noise[run], own_ends)
            picks = torch.zeros_like(chances[:, :1], dtype=torch.long)
            if chances.shape[1] > 1:
                sources = self._choice_sources(ids[run], chances)
                mixed = torch.cat([sources[0][:, :, :adapted], sources[1][:, :, adapted:]], 2).cumsum_(1)
                picks = (mixed < points(self.coordinates[0, ids[run]])[:, None] * mixed[:, -1:]).sum(1, keepdim=True)
                picked = torch.stack([source.gather(1, picks)[:, 0] for source in sources])
                log_sources.index_add_(1, cells.groups, picked.clamp_(min=1e-37).log_().double())
                choices.append(_Choices(torch.arange(run.start, run.stop, device=ids.device), sources[0], picks))
            log_target.index_add_(0, cells.groups, chances.gather(1, picks)[:, 0].double())
            values[run] = outcomes.take_along_dim(picks, 1)[:, 0].nan_to_num(0, 0, 0)
            is_unused[run] = (picks[:, 0] > 0) | is_solved
            if drawn.scores is not None and groups.network.is_number[cells.nodes[0]]:
                drawn.scores[run] = groups.network.normal_scores(cells.nodes, values[run])  # type: ignore[assignment]

        # Noise that went unused can have any distribution, and that of the proposal adds no variance.
        log_target += ((log_densities[0] - log_densities[1]) * self._padded(groups, is_unused)).sum(1)
        log_target += groups.log_probs(groups.children, drawn)
        log_sources += log_sources.new_tensor([adapted, defensive]).log()[:, None, None]
        own = torch.cat([log_sources[0, :, :adapted], log_sources[1, :, adapted:]], 1)
        log_weights = log_target + own - torch.logaddexp(*(2 * log_sources))
        log_weights = log_weights.nan_to_num(IMPOSSIBLE, IMPOSSIBLE).clamp(min=IMPOSSIBLE)
        return Draws(groups, drawn, log_weights, noise, ends, adapted, tuple(choices))

    def _padded(self, groups: Groups, values: Tensor) -> Tensor:
        """(groups, slots, draws), from the (cells, draws) values of the cells whose noise is adapted."""
        (chosen,) = self.is_adapted[groups.cell_ids].nonzero(as_tuple=True)
        padded = values.new_zeros(len(groups), self.mean.shape[1], values.shape[1])
        return padded.index_put_((groups.cells.groups[chosen], self.slot[groups.cell_ids[chosen]]), values[chosen])

    def _whitened(self, groups: Groups, noise: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.root[groups.ids], noise - self.mean[groups.ids], upper=False)

    def _steered(self, groups: Groups, normal: Tensor, adapted: int) -> tuple[Tensor, Tensor]:
        """From standard normal points: the noise, and each slot's log-density under each source, less a constant."""
        mean, root = self.mean[groups.ids], self.root[groups.ids]
        # Stretched tails bound the weights, and this much costs about 7% of the draws, whatever the size.
        bend = (0.5 * self.sizes[groups.ids].clamp(min=1) ** -0.25).to(normal)[:, None, None]
        stretched = (bend * normal[:, :, :adapted]).sinh_()
        noise = torch.cat([mean.baddbmm(root, stretched / bend), normal[:, :, adapted:]], 2)
        others = bend * self._whitened(groups, normal[:, :, adapted:])
        points, stretched = (
            torch.cat([normal[:, :, :adapted], others.asinh() / bend], 2),
            torch.cat([stretched, others], 2),
        )
        log_scales = root.diagonal(dim1=1, dim2=2).log()[:, :, None]
        squares = torch.stack([points.square_() + stretched.square_().log1p_() + 2 * log_scales, noise.square()])
        return noise, squares.mul_(-0.5)

    def _choice_sources(self, ids: Tensor, chances: Tensor) -> tuple[Tensor, Tensor]:
        """The adapted and the defensive probabilities of each outcome."""
        tilted, first = (
            (chances + each[ids, : chances.shape[1], None]).softmax(1) for each in (self.tilts, self.hints)
        )
        even = (chances > IMPOSSIBLE / 2).to(chances)
        return tilted, first.lerp_(even.div_(even.sum(1, keepdim=True).clamp_(min=1)), self.explored[ids, None, None])

    def refit(self, draws: Draws) -> None:
        """Match the weighted draws, as far as they differ from the proposal by more than chance (James and Stein)."""
        groups = draws.groups
        for cells, chances, picks in draws.choices:
            weights, size = draws.weights[groups.cells.groups[cells]], draws.effective[groups.cells.groups[cells], None]
            expected = (chances @ weights[:, :, None])[:, :, 0].clamp(min=1e-30)
            found = torch.zeros_like(expected).scatter_add_(1, picks[:, 0], weights)
            deviance = 2 * size * found.xlogy(found / expected).sum(1, keepdim=True)
            share = _share(deviance, (-expected.xlogy(expected).sum(1, keepdim=True)).exp(), size)
            share *= (groups.is_steered[cells] & draws.is_possible[groups.cells.groups[cells]])[:, None]
            self.tilts[groups.cell_ids[cells], : found.shape[1]] += (share * (found / expected - 1)).log1p()

        assert draws.noise is not None
        # Where a few draws hold all the weight, the best of them count alike, which leads towards the posterior.
        few = math.isqrt(draws.log_weights.shape[1])
        ceiling = draws.log_weights.topk(few).values[:, -1:].where(draws.effective[:, None] < few, math.inf)
        weights = draws.log_weights.minimum(ceiling.clamp(min=IMPOSSIBLE / 2)).softmax(1).to(self.mean)[:, None]
        points, size = self._whitened(groups, self._padded(groups, draws.noise)), 1 / weights.square().sum(2, True)
        shift = (points * weights).sum(2, keepdim=True)
        spread, identity = ((points - shift) * weights) @ (points - shift).mT, self._identity(groups)
        trace = _total(spread * identity)
        moved = shift * _share(_total(shift.square()), trace / size, size)
        change = spread + (shift - moved) * (shift - moved).mT - identity
        change *= _share(_total(change.square()), (trace.square() + _total(spread.square())) / size, size)
        root, failures = torch.linalg.cholesky_ex(change + torch.eye(change.shape[1]).to(change))
        self._assign(
            groups, self.mean[groups.ids] + self.root[groups.ids] @ moved, self.root[groups.ids] @ root, failures
        )

    def linearise(self, draws: Draws) -> None:
        """Regress the evidence's residuals on the noise, and solve that Gaussian model (García-Fernández et al., 2015).

        It needs no weights, so it finds a posterior that is far narrower than the draws. Linear Gaussians are exact.
        """
        groups, count = draws.groups, draws.adapted or draws.log_weights.shape[1]
        drawn = Values(*(None if each is None else each[:, :count] for each in draws.drawn))  # type: ignore[arg-type]
        cells = groups.children.select(groups.network.is_number[groups.children.nodes])
        ends = groups.known.values[cells[:2]][None, :, None].expand(2, -1, count)
        if draws.ends is not None:
            cells = Cells(*map(torch.cat, zip(cells, groups.cells.select(groups.has_ends), strict=True)))
            ends = torch.cat([ends, draws.ends[:, groups.has_ends, :count]], 1)
        if not len(cells.nodes):
            return
        found = [
            groups.apply(conditionals.residuals, cells.select(run), drawn, *ends[:, run])[0]
            for run in groups.runs(cells)
        ]
        places = ranks(cells.groups, torch.ones_like(cells.groups))
        residuals = ends.new_zeros(len(groups), int(places.max()) + 1, count, dtype=torch.float64)
        residuals[cells.groups, places] = torch.cat(found).double()

        assert draws.noise is not None
        noise = self._padded(groups, draws.noise[:, :count]).double()
        # A residual levels off far from its zero, so where one draw has all the weight, only the nearest few count.
        sizes, identity = self.sizes[groups.ids, None, None], torch.eye(noise.shape[1]).to(noise)
        used = (_NEAREST * draws.effective[:, None, None] + 2 * sizes).floor().clamp(max=count)
        is_used = (residuals.square().sum(1, True) + noise.square().sum(1, True)).argsort(2).argsort(2) < used
        centre, level = ((each * is_used).sum(2, True) / used for each in (noise, residuals))
        noise, residuals = (noise - centre) * is_used, (residuals - level) * is_used
        slopes = torch.linalg.solve_ex(noise @ noise.mT + 1e-20 * identity, noise @ residuals.mT)[0].mT
        spare = (used - 1 - sizes).clamp(min=1)
        weighted = slopes / (1 + (residuals - slopes @ noise).square().sum(2, keepdim=True) / spare)
        covariance = torch.linalg.inv_ex(identity + weighted.mT @ slopes)[0]
        root, failures = torch.linalg.cholesky_ex(covariance)
        is_silent = _total(slopes.abs())[:, 0, 0] == 0
        self._assign(groups, covariance @ weighted.mT @ (slopes @ centre - level), root, failures + is_silent)

    def _identity(self, groups: Groups) -> Tensor:
        """Over the slots that each group uses."""
        slots = torch.arange(self.mean.shape[1], device=self.mean.device)
        return (slots < self.sizes[groups.ids, None]).to(self.mean).diag_embed()

    def _assign(self, groups: Groups, mean: Tensor, root: Tensor, failures: Tensor) -> None:
        is_sound = (failures == 0)[:, None, None] & _total(mean + root).isfinite()
        self.mean[groups.ids] = mean.to(self.mean).where(is_sound, self.mean[groups.ids])
        self.root[groups.ids] = root.to(self.root).where(is_sound, self.root[groups.ids])


def _outcomes(
    groups: Groups, run: slice, drawn: Values, noise: Tensor, ends: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | bool]:
    """Some cells' (cells, outcomes, draws) values and log-probabilities, and which of them an identity gave.

    Rules narrow the `ends` in place.
    """
    cells, evidence, is_solved = groups.cells.select(run), groups.evidence, False
    most = int(groups.outcomes[run].max())  # a factor pads its nodes to the widest
    if groups.is_spread[run.start]:
        if ends is not None and len(bound := groups.is_bound(cells).nonzero()[:, 0]):
            log_measure = torch.full_like(noise, torch.nan)
            ends[0, bound], ends[1, bound], log_measure[bound] = groups.tightened(cells.select(bound), drawn)
            is_solved = ~log_measure.isnan()  # type: ignore[assignment]
        value, chances, atoms = groups.apply(conditionals.numbers, cells, drawn, noise, *(() if ends is None else ends))
        if ends is not None and isinstance(is_solved, Tensor) and is_solved.any():
            value = value.where(~is_solved, ends[0])
            score = (groups.apply(log_prob, cells, drawn, value)[0] + log_measure)[:, None]
            chances = chances.where(~is_solved[:, None], pad(score, (0, 0, 0, atoms.shape[1]), value=IMPOSSIBLE))
        chances = chances[:, :most].nan_to_num(IMPOSSIBLE).clamp(min=IMPOSSIBLE)
        return torch.cat([value[:, None], atoms], 1)[:, :most], chances, is_solved
    if groups.is_listed[run.start]:
        assert evidence.sets is not None
        points = evidence.sets[cells.nodes]
        (chances,) = groups.apply(conditionals.listed, cells, drawn, points.nan_to_num()[:, :, None])
    else:
        (chances,) = groups.apply(conditionals.categories, cells, drawn)
        chances = chances[:, :most]
        points = torch.arange(chances.shape[1]).to(chances).expand(len(chances), -1)
    if evidence.bounds is not None:
        chances = chances.masked_fill(~evidence.allows(*cells[:2], points)[:, :, None], IMPOSSIBLE)
    return points[:, :, None], chances.clamp(min=IMPOSSIBLE), is_solved


def _share(signal: Tensor, chance: Tensor, size: Tensor) -> Tensor:
    return (1 - chance / signal.clamp(min=1e-30)).clamp(min=0).minimum(size / (size + 1))


def _total(matrices: Tensor) -> Tensor:
    return matrices.sum((1, 2), keepdim=True)
