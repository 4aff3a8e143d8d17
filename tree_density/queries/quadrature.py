r"""Sum-product on any forest, by adaptive quadrature: with points :math:`x_{ik}` and weights :math:`w_{ik}`,

.. math:: m_i(x_{pa(i)}) \approx \sum_k w_{ik} f_i(x_{ik} \mid x_{pa(i)}) \prod_{c \in ch(i)} m_c(x_{ik}).

The observed cells cut a row into small trees of missing cells. All such trees, of all the rows, make
one forest. It is first solved on one grid for each variable, so that rows can share their links. Trees
that those grids do not resolve are solved again, on grids of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..evaluation.factorisation import Factorisation
from ..evaluation.sampling import complete
from ..factors.transform_fitting import fit_transform
from ..inference.grids import Grids, cell_edges, roughness
from ..inference.states import StateForest, draw_states
from ..randomness import generator, seeded, uniform
from .base import Atoms, Engine, Evidence, has_evidence_below
from .cells import CellFactors
from .missing_trees import Links, MissingTrees, blur_error

SIZES = (192, 160, 160, 160, 192, 256, 256, 384, 512, 768, 1024)
"""The points of the shared grids, and then of each refinement."""
_ROUGHNESS, _STRICT_ATTEMPTS = 0.003, 6
_PILOT_DRAWS = 1024


@dataclass
class Solution:
    trees: MissingTrees
    grids: Grids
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

    least_block, is_heavy = 1 << 22, True

    def __init__(self, model: Factorisation, contexts: Tensor | None, share: float, is_coarse: bool = False) -> None:
        super().__init__(model)
        self.links = Links(model)
        self.parent, self.levels = self.links.parent, self.links.levels
        self.block_cells = self.least_block  # its levels are those of the missing cells alone
        self.contexts, self.share, self.is_coarse = contexts, share, is_coarse
        self.sizes = [max(size // (3 if is_coarse else 1), 64) for size in SIZES]
        self.size = max(self.sizes[0], *model.layout.schema.levels)
        self.cost = int(len(model) * (1 + share * self.size))
        self.context_cost = int(len(model) * share**2 * self.size**2) // 4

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
            rows = complete(model, model.loc.new_full((len(model), _PILOT_DRAWS), torch.nan), context)
            few = pad(rows[:, :64], (0, 0, 0, 1)), None if context is None else context[:, :64]
            again = torch.cat([term.factor.sample(term.given(*few)) for term in model.terms])
            return rows, again[model.position]

    @cached_property
    def is_sharp(self) -> Tensor:
        """The continuous variables that a continuous parent often pins down more finely than a shared grid."""
        rows, again = self._pilot
        given_parent, overall = ((draws - rows[:, :64]).abs().quantile(0.25, 1) for draws in (again, rows[:, -64:]))
        return (given_parent < 0.04 * overall) & (self.levels == 0) & (self.levels[self.parent] == 0)

    def _shared_grids(self, nodes: Tensor) -> Grids:
        """Even in normal scores across the bulk, and then reaching far into the tails."""
        distinct, position = nodes.unique(return_inverse=True)
        steps = torch.linspace(-1, 1, self.size + 2, dtype=torch.float64, device=nodes.device)
        controls = (3.5 * steps + 3 * steps**3 + 45 * steps**31).repeat(len(distinct), 1)
        if (is_continuous := self.levels[distinct] == 0).any():
            curve = fit_transform(self._pilot[0][distinct[is_continuous]].double().nan_to_num())[0]
            controls[is_continuous] = curve.values(controls[is_continuous])
        return Grids.through(controls).with_codes(self.levels[distinct]).select(position)

    def _solve(self, evidence: Evidence, is_needed: Tensor, peaks: Tensor | None = None) -> Iterator[Solution]:
        """`peaks` is the most mass that one point may hold, for each variable, where sums are not the aim."""
        (cells,) = (is_needed & evidence.values.isnan()).flatten().nonzero(as_tuple=True)
        pending = (
            [(MissingTrees(self.links, evidence, cells), self._shared_grids(cells // evidence.rows), 0)]
            if len(cells)
            else []
        )
        while pending:
            trees, grids, attempt = pending.pop()
            # Refined grids can be finer than float32.
            factors = CellFactors(
                self.model, evidence.contexts, torch.float64 if attempt > 1 else evidence.values.dtype
            )
            forest = trees.forest(factors, grids, is_shared=not attempt)
            masses = forest.marginals()[:, :, 0]
            guide = masses.detach()
            if attempt < _STRICT_ATTEMPTS:
                guide = guide + trees.hidden_peaks(factors, grids, self.is_sharp)
            is_rough = self._is_rough(trees, forest, guide, attempt, peaks)
            yield Solution(trees, grids, forest, masses, ~is_rough)
            if not is_rough.any():
                continue
            if attempt + 1 == len(SIZES):
                node = int(trees.nodes[is_rough][0])
                raise ValueError(f"quadrature cannot resolve variable {node}; check the rows for extreme values")
            size = max(self.sizes[attempt + 1], int(self.levels[trees.nodes[is_rough]].max()))
            for chosen in trees.batches(is_rough, size):
                finer = grids.select(chosen).refined(guide[chosen], size).with_codes(self.levels[trees.nodes[chosen]])
                pending.append((MissingTrees(self.links, evidence, trees.cells[chosen]), finer, attempt + 1))

    def _is_rough(
        self, trees: MissingTrees, forest: StateForest, masses: Tensor, attempt: int, peaks: Tensor | None
    ) -> Tensor:
        """Which missing cells lie in trees that need finer grids."""
        is_late, is_continuous = attempt >= _STRICT_ATTEMPTS, ~trees.is_discrete
        is_rough = ~((masses.sum(1) - 1).abs() < _ROUGHNESS)
        if self.is_coarse:
            is_rough = (is_rough | (masses.amax(1) > 0.35) & is_continuous) & (not is_late)
        else:
            # Across a sharp link a parent's points show as a comb, which no grid of the child's can smooth.
            # The parent's roughness and the blur's error then speak for the child.
            is_comb = self.is_sharp[trees.nodes] & (trees.depth > 0) & is_late
            doubt = (roughness(masses) * ~is_comb + masses[:, 0] + masses[:, -1]) * is_continuous
            is_rough |= doubt.maximum(blur_error(trees, forest, masses)) > _ROUGHNESS * (3 if is_late else 1)
            if not attempt:  # shared grids cover everything, so a conditional that does not sum to 1 has a narrow peak
                is_rough |= trees.leak > _ROUGHNESS
            if peaks is not None and not is_late:
                is_rough |= (masses.amax(1) > peaks[trees.nodes]) & is_continuous
        is_rough_root = torch.zeros_like(is_rough).index_fill_(0, trees.root[is_rough], True)
        if attempt + 1 == len(SIZES):  # beside the score of a wild outlier, the error is nothing
            terms = forest.log_terms()[:, 0].detach()
            is_rough_root &= ~(torch.zeros_like(terms).index_add_(0, trees.root, terms) < -1e3)
        return is_rough_root[trees.root]

    def log_evidence(self, evidence: Evidence) -> Tensor:
        is_present = ~evidence.values.isnan()
        scores = self.model.node_log_probs(evidence.filled, evidence.context)
        total = scores.where(is_present & is_present[self.parent], 0).sum(0).double()
        for found in self._solve(evidence, has_evidence_below(self.model, is_present)):
            total = total.index_add(0, found.trees.rows[found.is_final], found.forest.log_terms()[found.is_final, 0])
        return total

    def marginals(self, evidence: Evidence, node: int | None) -> Iterator[Atoms]:
        wanted = torch.full_like(self.parent, node is None, dtype=torch.bool)
        wanted[node or 0] = True
        is_needed = has_evidence_below(self.model, ~evidence.values.isnan() | wanted[:, None])
        for found in self._solve(evidence, is_needed, None if node is None else torch.where(wanted, 0.05, 1.0)):
            chosen = found.is_final & wanted[found.trees.nodes]
            yield Atoms(found.trees.cells[chosen], found.grids.points[chosen], found.masses[chosen])

    def sample(self, evidence: Evidence, count: int) -> Tensor:
        rows = evidence.values.flatten()[:, None].repeat(1, count)
        peaks = torch.full_like(self.parent, 0.13, dtype=torch.float64) if count > 64 else None
        for found in self._solve(evidence, has_evidence_below(self.model, ~evidence.values.isnan()), peaks):
            if found.is_final.any():
                rows[found.trees.cells[found.is_final]] = self._draw(found, count)[found.is_final].to(rows.dtype)
        context = None if evidence.context is None else evidence.context.repeat_interleave(count, 1)
        return complete(self.model, rows.view(len(self.model), -1), context).view(len(self.model), -1, count)

    def _draw(self, found: Solution, count: int) -> Tensor:
        """Draw a point of each grid, spread it over its cell, and mend the link that this blurs."""
        trees, points, forest = found.trees, found.grids.points, found.forest
        factors = CellFactors(self.model, trees.evidence.contexts, trees.evidence.values.dtype)
        members = forest.levels.split(torch.arange(len(points), device=points.device))
        edges = forest.levels.split(cell_edges(points))

        def spread(level: int, states: Tensor) -> Tensor:
            low, high = edges[level].gather(1, states), edges[level].gather(1, states + 1)
            return torch.where(trees.is_discrete[members[level], None], states, low.lerp(high, uniform(low)))

        def receive(level: int, above: Tensor) -> Tensor:
            (parent, parent_states), cells, below = above.unbind(1), members[level], forest.below[level][:, :, 0]
            states = draw_states(forest.given(level, parent_states.long()[:, None]), 1)[:, 0, :, 0]
            # One Metropolis step that proposes from the factor itself. Across a sharp link it always moves.
            at = trees.nodes[cells], trees.contexts[cells], parent, parent
            proposal = factors.apply(lambda factor, _, given: factor.sample(given), *at)
            landing = torch.searchsorted(edges[level][:, 1:-1].contiguous(), proposal)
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
        trees, forest, (points, log_weights) = found.trees, found.forest, found.grids
        is_continuous = ~trees.is_discrete[:, None]
        unary = forest.unary - (log_weights * is_continuous)[:, :, None]  # densities, not masses
        state = StateForest(forest.levels, unary, forest.links, forest.key, by_products=False).mode()
        best, step = points.gather(1, state), log_weights.gather(1, state).exp() * is_continuous
        offsets = torch.linspace(-2, 2, max(9, int(self.levels[trees.nodes].max()) | 1), dtype=best.dtype).to(best)
        for _ in range(20):
            local = Grids(best + step * offsets, best.new_zeros(len(best), len(offsets)))
            local = local.with_codes(self.levels[trees.nodes])
            state = trees.forest(factors, local, is_shared=False, blur=False).mode()
            best = local.points.gather(1, state)
            step = step * torch.where(offsets[state].abs() == 2, 1.0, 0.45)
        return best[:, 0]
