r"""Sum-product on any forest, by adaptive quadrature: with points :math:`x_{ik}` and weights :math:`w_{ik}`,

.. math:: m_i(x_{pa(i)}) \approx \sum_k w_{ik} f_i(x_{ik} \mid x_{pa(i)}) \prod_{c \in ch(i)} m_c(x_{ik}).

The observed cells cut a row into small trees of missing cells. All such trees, of all the rows, make
one forest. It is first solved on one grid for each variable, so that rows can share their links. Trees
that those grids do not resolve are solved again, on grids of their own.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..evaluation.factorisation import Factorisation, Term
from ..evaluation.sampling import complete
from ..factors.recorded import Recorded
from ..factors.transform_fitting import fit_transform
from ..inference.grids import Grids
from ..inference.snapping import Snapped
from ..inference.states import IMPOSSIBLE, StateForest, draw_states
from ..randomness import generator, normal, seeded, uniform
from ..tensors import index
from .base import Atoms, Engine, Evidence, has_evidence_below
from .cells import CellFactors
from .missing_trees import Links, MissingTrees, blur_error

SIZES = (192, 160, 160, 160, 192, 256, 256, 384, 512, 768, 1024)
"""The points of the shared grids, and then of each refinement."""
_ROUGHNESS, _STRICT_ATTEMPTS = 0.003, 6
_PILOT_DRAWS, _PILOT_SWEEPS = 1024, 4


@dataclass
class Solution:
    trees: MissingTrees
    snapped: Snapped
    forest: StateForest
    masses: Tensor
    is_final: Tensor
    """The missing cells whose whole trees are resolved. The others come again in a later solution."""


class QuadratureEngine(Engine):
    """Sum-product and max-product over grids.

    Args:
        contexts: Some standardised (features, contexts), which the shared grids should suit.
        share: The share of the cells that are missing.
    """

    least_block, is_heavy, is_dear = 1 << 22, True, True

    def __init__(self, model: Factorisation, contexts: Tensor | None, share: float, is_coarse: bool = False) -> None:
        super().__init__(model)
        self.links = Links(model)
        self.parent, self.levels, self.domains = self.links.parent, self.links.levels, model.domains
        self.block_cells = self.least_block  # its levels are those of the missing cells alone
        self.contexts, self.share, self.is_coarse = contexts, share, is_coarse
        self.sizes = [max(size // (3 if is_coarse else 1), 64) for size in SIZES]
        self.size = max(self.sizes[0], *model.layout.schema.levels)
        states = self.size + (0 if self.domains is None else 2 + self.domains.atoms.shape[1])
        self.cost = int(len(model) * (1 + share * states))
        self.context_cost = int(len(model) * share**2 * states**2) // 4

    def coarse(self) -> "QuadratureEngine":
        return self if self.is_coarse else QuadratureEngine(self.model, self.contexts, self.share, is_coarse=True)

    @cached_property
    def _pilot(self) -> tuple[Tensor, Tensor]:
        """(variables, draws) standardised rows, and a second draw of each cell given the same parent."""
        model, context = self.model, None
        with seeded(0), torch.no_grad():
            if self.contexts is not None:
                chosen = torch.randint(
                    self.contexts.shape[1],
                    (_PILOT_DRAWS,),
                    device=model.loc.device,
                    generator=generator(model.loc.device),
                )
                context = self.contexts[:, chosen]
            columns = _rough_rows(model, context)
            few = columns[:, :64], None if context is None else context[:, :64]
            rows, again = (
                torch.cat([_spread_draws(term, *data) for term in model.terms])[model.position]
                for data in ((columns, context), few)
            )
            return rows, again

    @cached_property
    def is_sharp(self) -> Tensor:
        """The continuous variables that a continuous parent often pins down more finely than a shared grid."""
        rows, again = self._pilot
        given_parent, overall = ((draws - rows[:, :64]).abs() for draws in (again, rows[:, -64:]))
        spread = overall.quantile(0.25, 1)
        if self.domains is not None:  # a parent's point mass makes most pairs of rows alike
            spread = spread.maximum(overall.quantile(0.9, 1) / 5 * self.domains.restricts[self.parent, 0])
        return (given_parent.quantile(0.25, 1) < 0.04 * spread) & (self.levels == 0) & (self.levels[self.parent] == 0)

    def _snapped(self, grids: Grids, nodes: Tensor) -> Snapped:
        return Snapped.of(grids, self.levels[nodes], None if self.domains is None else self.domains.select(nodes))

    def _shared_grids(self, nodes: Tensor) -> Snapped:
        """Even in normal scores across the bulk, and then reaching far into the tails."""
        distinct, position = nodes.unique(return_inverse=True)
        steps = torch.linspace(-1, 1, self.size + 2, dtype=torch.float64, device=nodes.device)
        controls = (3.5 * steps + 3 * steps**3 + 45 * steps**31).repeat(len(distinct), 1)
        if (is_continuous := self.levels[distinct] == 0).any():
            curve = fit_transform(self._pilot[0][distinct[is_continuous]].double().nan_to_num())[0]
            controls[is_continuous] = curve.values(controls[is_continuous])
        return self._snapped(Grids.through(controls), distinct).select(position)

    def _solve(self, evidence: Evidence, is_needed: Tensor, peaks: Tensor | None = None) -> Iterator[Solution]:
        """`peaks` is the most mass that one point may hold, for each variable, where sums are not the aim."""
        (cells,) = (is_needed & evidence.values.isnan()).flatten().nonzero(as_tuple=True)
        pending = (
            [(MissingTrees(self.links, evidence, cells), self._shared_grids(cells // evidence.rows), 0)]
            if len(cells)
            else []
        )
        while pending:
            trees, snapped, attempt = pending.pop()
            # Refined grids can be finer than float32.
            factors = CellFactors(
                self.model, evidence.contexts, torch.float64 if attempt > 1 else evidence.values.dtype
            )
            forest = trees.forest(factors, snapped.states, snapped.size, is_shared=not attempt)
            masses = forest.marginals()[:, :, 0]
            guide = masses.detach()
            if attempt < _STRICT_ATTEMPTS:
                guide = guide + trees.hidden_peaks(factors, snapped, self.is_sharp)
            is_rough = self._is_rough(trees, snapped, forest, guide, attempt, peaks)
            yield Solution(trees, snapped, forest, masses, ~is_rough)
            if not is_rough.any():
                continue
            if attempt + 1 == len(SIZES):
                node = int(trees.nodes[is_rough][0])
                raise ValueError(f"quadrature cannot resolve variable {node}; check the rows for extreme values")
            size = max(self.sizes[attempt + 1], int(self.levels[trees.nodes[is_rough]].max()))
            for chosen in trees.batches(is_rough, size):
                rough = snapped.select(chosen)
                finer = self._snapped(rough.grids.refined(rough.unsnapped(guide[chosen]), size), trees.nodes[chosen])
                pending.append((MissingTrees(self.links, evidence, trees.cells[chosen]), finer, attempt + 1))

    def _is_rough(
        self,
        trees: MissingTrees,
        snapped: Snapped,
        forest: StateForest,
        masses: Tensor,
        attempt: int,
        peaks: Tensor | None,
    ) -> Tensor:
        """Which missing cells lie in trees that need finer grids."""
        is_late, spread = attempt >= _STRICT_ATTEMPTS, masses * snapped.is_spread
        is_rough = ~((masses.sum(1) - 1).abs() < _ROUGHNESS)
        if self.is_coarse:
            is_rough = (is_rough | (spread.amax(1) > 0.35)) & (not is_late)
        else:
            # Across a sharp link a parent's points show as a comb, which no grid of the child's can smooth.
            # The parent's roughness and the blur's error then speak for the child.
            is_comb = self.is_sharp[trees.nodes] & (trees.depth > 0) & is_late
            doubt = snapped.error(masses) * ~is_comb + spread[:, 0] + spread[:, snapped.size - 1]
            is_rough |= doubt.maximum(blur_error(trees, forest, masses, snapped.is_spread)) > _ROUGHNESS * (
                3 if is_late else 1
            )
            if not attempt:  # shared grids cover everything, so a conditional that does not sum to 1 has a narrow peak
                is_rough |= trees.leak > _ROUGHNESS
            if peaks is not None and not is_late:
                is_rough |= spread.amax(1) > peaks[trees.nodes]
        is_rough_root = torch.zeros_like(is_rough).index_fill_(0, trees.root[is_rough], True)
        if attempt + 1 == len(SIZES):  # beside the score of a wild outlier, the error is nothing
            terms = forest.log_terms()[:, 0].detach()
            is_rough_root &= ~(torch.zeros_like(terms).index_add_(0, trees.root, terms) < -1e3)
        return is_rough_root[trees.root]

    def log_evidence(self, evidence: Evidence) -> Tensor:
        is_present = ~evidence.values.isnan()
        scores = self.model.node_log_probs(evidence.filled, evidence.context)
        total = scores.where(is_present & is_present[self.parent], 0).sum(0).double()
        for found in self._solve(evidence, has_evidence_below(self.model, evidence.is_given)):
            total = total.index_add(0, found.trees.rows[found.is_final], found.forest.log_terms()[found.is_final, 0])
        return total

    def marginals(self, evidence: Evidence, node: int | None) -> Iterator[Atoms]:
        wanted = torch.full_like(self.parent, node is None, dtype=torch.bool)
        wanted[node or 0] = True
        is_needed = has_evidence_below(self.model, evidence.is_given | wanted[:, None])
        for found in self._solve(evidence, is_needed, None if node is None else torch.where(wanted, 0.05, 1.0)):
            chosen = found.is_final & wanted[found.trees.nodes]
            points, edges = found.snapped.states.points[chosen], None
            if node is not None:
                edges = found.snapped.select(chosen).stretches()
            yield Atoms(found.trees.cells[chosen], points, found.masses[chosen], edges)

    def sample(self, evidence: Evidence, count: int) -> Tensor:
        rows = evidence.values.flatten()[:, None].repeat(1, count)
        peaks = torch.full_like(self.parent, 0.13, dtype=torch.float64) if count > 64 else None
        for found in self._solve(evidence, has_evidence_below(self.model, evidence.is_given), peaks):
            if found.is_final.any():
                rows[found.trees.cells[found.is_final]] = self._draw(found, count)[found.is_final].to(rows.dtype)
        context = None if evidence.context is None else evidence.context.repeat_interleave(count, 1)
        return complete(self.model, rows.view(len(self.model), -1), context).view(len(self.model), -1, count)

    def _draw(self, found: Solution, count: int) -> Tensor:
        """Draw a point of each grid, spread it over its cell, and mend the link that this blurs."""
        trees, forest = found.trees, found.forest
        factors = CellFactors(self.model, trees.evidence.contexts, trees.evidence.values.dtype)
        members = forest.levels.split(torch.arange(len(trees.cells), device=trees.cells.device))
        snapped = [found.snapped.select(cells) for cells in members]

        def spread(level: int, states: Tensor) -> Tensor:
            return snapped[level].draw(states, uniform(found.masses, *states.shape))

        def receive(level: int, above: Tensor) -> Tensor:
            (parent, parent_states), cells, below = above.unbind(1), members[level], forest.below[level][:, :, 0]
            states = draw_states(forest.given(level, parent_states.long()[:, None]), 1)[:, 0, :, 0]
            # One Metropolis step that proposes from the factor itself. Across a sharp link it always moves.
            at = trees.nodes[cells], trees.contexts[cells], parent, parent
            proposal = factors.apply(lambda factor, _, given: factor.sample(given), *at)
            landing = snapped[level].state_of(proposal)
            is_taken = uniform(proposal).log() < below.gather(1, landing) - below.gather(1, states)
            return torch.stack([proposal.where(is_taken, spread(level, states)), landing.where(is_taken, states)], 1)

        roots = draw_states(forest.below[0][:, :, 0], count)
        return forest.levels.downward(torch.stack([spread(0, roots), roots], 1), receive)[:, 0]

    def mode(self, evidence: Evidence) -> Tensor:
        rows = evidence.values.flatten().double()
        factors = CellFactors(self.model, evidence.contexts, torch.float64)
        for found in self._solve(evidence, torch.ones_like(evidence.values, dtype=torch.bool)):
            if found.is_final.any():
                best = self._climb(found, factors)
                rows = rows.index_copy(0, found.trees.cells[found.is_final], best[found.is_final])
        return rows.view_as(evidence.values)

    def _climb(self, found: Solution, factors: CellFactors) -> Tensor:
        """The best points of the grids, and then of ever smaller grids around them."""
        trees, forest, snapped = found.trees, found.forest, found.snapped
        (points, log_weights), domains, levels = snapped.states, snapped.domains, self.levels[trees.nodes]
        is_continuous = levels[:, None] == 0
        unary = forest.unary - (log_weights * (log_weights > IMPOSSIBLE))[:, :, None]  # densities, not masses
        state = StateForest(forest.levels, unary, forest.links, forest.key, by_products=False).mode()
        best, step = points.gather(1, state), log_weights.gather(1, state).exp() * is_continuous
        offsets = torch.linspace(-2, 2, max(9, int(levels.max()) | 1), dtype=best.dtype).to(best)
        own = Grids(points[:, snapped.size :], (log_weights[:, snapped.size :] <= IMPOSSIBLE) * IMPOSSIBLE)
        for _ in range(20):
            near = best + step * offsets
            if domains is not None:  # the ends and the atoms stay in the running
                near = domains.nearest(best + step.maximum(domains.step) * offsets)
            local = Grids(near, torch.zeros_like(near)).with_codes(levels)
            local = Grids(*(torch.cat(pair, 1) for pair in zip(local, own, strict=True)))
            state = trees.forest(factors, local, None, is_shared=False).mode()
            best = local.points.gather(1, state)
            step = step * torch.where((state == 0) | (state == len(offsets) - 1), 1.0, 0.45)
        return best[:, 0]


def _rough_rows(model: Factorisation, context: Tensor | None) -> Tensor:
    """Columns for `Term.read`. In a deep tree an accelerator draws all the variables at once, a few times over.

    Each then has the right distribution given a distant ancestor, which is enough to place a first grid.
    """
    columns = model.loc.new_full((len(model), _PILOT_DRAWS), torch.nan)
    if columns.device.type == "cpu" or max(model.layout.structure.depths) <= _PILOT_SWEEPS:
        return pad(complete(model, columns, context), (0, 0, 0, 1))
    levels = index(model.layout.schema.array, columns.device)[:, None]
    columns = pad(normal(columns).where(levels == 0, (uniform(columns) * levels).floor()), (0, 0, 0, 1))
    for _, term in itertools.product(range(_PILOT_SWEEPS), model.terms):
        columns[term.nodes] = term.factor.sample(term.given(columns, context))
    return columns


def _spread_draws(term: Term, columns: Tensor, context: Tensor | None) -> Tensor:
    """Draws that never tie: none is at an atom, and each is spread over its step."""
    factor, given = term.factor, term.given(columns, context)
    if not isinstance(factor, Recorded):
        return factor.sample(given)
    draws = factor.without_atoms().sample(given)
    return draws + factor.domains.step * (uniform(draws) - 0.5)
