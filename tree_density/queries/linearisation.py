r"""A Gaussian approximation to each row's posterior, by iterated posterior linearisation.

A continuous factor is a map :math:`x_i = T_i(\epsilon_i, x_{pa(i)})` of standard normal noise. Secants
across the present posterior make each map linear, the linear network gives the next posterior exactly,
and so on (García-Fernández et al., 2015). For linear Gaussian factors the first round is exact.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..evaluation.factorisation import Factorisation, Term
from ..factors.base import SMALLEST_SCALE
from ..factors.recorded import continuous_part
from ..inference.gaussian import NetworkPosterior
from ..tensors import per_chunk
from .base import Evidence

_ROUNDS = 3
_FARTHEST_NOISE = 2.0
"""Far out in a heavy tail, a factor's slope says little of its bulk."""


class Linearisation:
    """Linear equations for each row, in which the (variables, rows) continuous `cells` are unknown.

    A factor that is discrete or at an atom, or reads any other missing cell, is replaced by a standard normal.
    A grid's rounding counts as more noise.
    """

    @torch.no_grad()
    def __init__(self, model: Factorisation, evidence: Evidence, cells: Tensor) -> None:
        size, levels = len(model), model.layout.schema.array
        self.terms = [
            term for term, nodes in zip(model.terms, model.layout.groups, strict=True) if not levels[nodes[0]]
        ]
        slots, filled, context = max(term.slots for term in self.terms), evidence.filled[:-1], evidence.context
        self.values = filled.double().masked_fill(cells, torch.nan)
        self.is_unknown = pad(evidence.values.isnan() & ~cells, (0, 0, 0, 1))
        self.rounding, self.is_at_atom = self.values.new_zeros(size + 1, 1), torch.zeros_like(cells)
        if (domains := model.domains) is not None:
            self.rounding[:-1] = domains.step / 12**0.5
            self.is_at_atom = (domains.atom_at(filled) > 0) & ~evidence.values.isnan()
        self.parents = torch.full((size, slots), size, device=cells.device)
        self.slopes = self.values.new_zeros(size, slots, evidence.rows)
        self.offset, self.scale = torch.zeros_like(self.values), torch.ones_like(self.values)
        for term in self.terms:
            self.parents[term.nodes, : term.slots] = term.parents[:, : term.slots]
        self.most_rows = per_chunk(size * (slots + 1) ** 2 + int(cells.sum(0).max()) ** 2, cells.device, 1 << 21)

        step = min(self.most_rows, max(16, model.chunk_rows() // (slots + 2)))
        for rows in cells.any(0).nonzero()[:, 0].split(step):
            mean, spread = filled[:, rows], cells[:, rows].to(filled.dtype)
            for round_ in range(_ROUNDS):
                for term in self.terms:
                    self._fit(term, rows, mean, spread, None if context is None else context[:, rows], round_ > 0)
                posterior = self.posterior(rows)
                is_sound = posterior.log_volume.isfinite() & posterior.mean.isfinite().all(0)
                mean = posterior.mean.to(mean.dtype).where(is_sound, mean)
                spread = posterior.variance().sqrt().to(mean.dtype).where(is_sound, spread)
            failed = rows[~is_sound]  # rounding left their precisions singular
            self.slopes[..., failed], self.offset[:, failed], self.scale[:, failed] = 0, mean[:, ~is_sound].double(), 1

    def _fit(
        self, term: Term, rows: Tensor, mean: Tensor, spread: Tensor, context: Tensor | None, is_located: bool
    ) -> None:
        """Secants of `term`'s maps: one across the noise, and one across each continuous parent."""
        factor, slots, columns = continuous_part(term.factor), term.slots, pad(mean, (0, 0, 0, 1))
        noise = torch.zeros_like(mean[term.nodes])
        if is_located:
            noise = factor.to_noise(*term.read(columns, context)).clamp(-_FARTHEST_NOISE, _FARTHEST_NOISE)
        parents = columns[term.parents]
        steps = pad(spread, (0, 0, 0, 1))[term.parents].clamp(min=1e-3) * (term.parents < len(mean))[:, :, None]
        # The points are ahead along each parent and then the noise, and then behind along each.
        directions = torch.eye(slots + 1, dtype=mean.dtype, device=mean.device)
        directions = torch.cat([directions, -directions], 1)[:, :, None]
        moves = pad(directions[:-1], (0, 0, 0, 0, 0, parents.shape[1] - slots))
        given = term.assemble(
            (parents[:, :, None] + steps[:, :, None] * moves).flatten(2),
            None if context is None else context.repeat(1, 2 * slots + 2)[None],
        )
        images = factor.from_noise((noise[:, None] + directions[-1]).flatten(1), given).double()
        ahead, behind = images.view(len(noise), 2, slots + 1, -1).unbind(1)
        rises = (ahead - behind) / 2
        slopes, scale = rises[:, :-1] / steps[:, :slots].clamp(min=1e-3), rises[:, -1].clamp(min=SMALLEST_SCALE)
        offset = (ahead + behind).mean(1) / 2 - scale * noise - (slopes * parents[:, :slots]).sum(1)

        is_open = pad(self.values[:, rows].isnan(), (0, 0, 0, 1))[term.parents[:, :slots]]
        blur = (slopes * self.rounding[term.parents[:, :slots]] * is_open).square().sum(1)
        scale = (scale.square() + self.rounding[term.nodes].square() + blur).sqrt()

        unknown = self.is_unknown[:, rows]
        is_kept = (
            ~unknown[term.nodes]
            & ~unknown[term.parents].any(1)
            & ~self.is_at_atom[:, rows][term.nodes]
            & offset.isfinite()
        )
        at = term.nodes[:, None], rows
        self.offset[at], self.scale[at] = offset.where(is_kept, 0), scale.where(is_kept, 1)
        self.slopes.mT[(*at, slice(slots))] = slopes.where(is_kept[:, None], 0).mT

    def posterior(self, rows: Tensor) -> NetworkPosterior:
        equations = self.slopes, self.offset, self.scale, self.values
        return NetworkPosterior(self.parents, *(tensor[..., rows] for tensor in equations))
