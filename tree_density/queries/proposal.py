r"""Importance weights for the missing cells of any network.

Missing cells that share no factor are independent given the rest, so each group of them is weighted
apart. Within a group, some draws come from the cells' own factors :math:`f` (likelihood weighting), and
a share :math:`a` from a Gaussian approximation :math:`g` to the posterior. By the balance heuristic
(Veach and Guibas, 1995), every draw has the weight

.. math:: w = p(\text{observed} \mid \text{missing}) \, f / ((1 - a) f + a g),

which is at most :math:`1 / (1 - a)` times the likelihood, however poor :math:`g` is. A draw of :math:`g` is
rounded to a variable's grid, and one of :math:`f` is spread evenly over its step, so that both have densities.
"""

import contextlib
import math

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import pad

from ..evaluation.factorisation import Factorisation
from ..evaluation.sampling import complete
from ..inference.states import IMPOSSIBLE, draw_states
from ..randomness import normal, uniform
from ..tensors import index, per_chunk
from .base import Evidence, has_evidence_below
from .linearisation import Linearisation

_MOST_GAUSSIAN_CELLS = 256
"""In one row. The Gaussian's cost is cubic in their number, and beyond this it outweighs the draws."""


class Proposal:
    """For one block of rows. A mixture's hidden component joins a row's cells into one group.

    Args:
        wanted: (variables, rows): the missing cells that matter. It holds all their missing ancestors.
        with_gaussian: Whether there will be enough draws to repay the approximation.
    """

    def __init__(self, model: Factorisation, evidence: Evidence, wanted: Tensor, with_gaussian: bool) -> None:
        self.model, self.evidence, self.wanted = model, evidence, wanted
        self.linearisation: Linearisation | None = None
        self.domains = model.domains
        self.most_rows, observed = evidence.rows, ~evidence.values.isnan()
        if model.log_weights is not None:
            self.group, self.groups = torch.zeros_like(wanted, dtype=torch.long), 1
            self.log_components = _component_proposal(model, evidence)
            return
        self.group = independent_groups(model, wanted, observed)
        self.groups = int(self.group.max()) + 1
        is_continuous = index(model.layout.schema.array, wanted.device)[:, None] == 0
        cells = wanted & is_continuous & has_evidence_below(model, observed)
        cells &= cells.sum(0) <= _MOST_GAUSSIAN_CELLS
        if with_gaussian and cells.any():
            with contextlib.suppress(NotImplementedError):  # a user's factor need not have quantiles
                self.linearisation = Linearisation(model, evidence, cells)
                self.most_rows = self.linearisation.most_rows

    def strata(self, count: int) -> list[int]:
        """How many of `count` draws come from each source, in order."""
        return [count] if self.linearisation is None or count < 4 else [count // 2, count - count // 2]

    def batches(self, rows: Tensor, count: int) -> tuple[Tensor, ...]:
        """`rows`, few enough at a time for `count` draws of each."""
        return rows.split(min(self.most_rows, per_chunk(len(self.model) * count, rows.device, 1 << 21)))

    def draw(self, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """(variables + 1, rows, count) draws that end with the component, and (groups, rows, count) log-weights."""
        model, evidence = self.model, self.evidence.select(rows)
        values, context = evidence.values[:, :, None].expand(-1, -1, count), evidence.context
        context = None if context is None else context.repeat_interleave(count, 1)
        labels, log_ratio = values.new_zeros(len(rows), count), values.new_zeros(())
        if model.log_weights is not None:
            labels = draw_states(self.log_components[rows], count)
            log_ratio = (model.log_weights - self.log_components[rows]).gather(1, labels)
            context = model.with_component(context, labels.flatten())
        start, gaussian, from_gaussian = values, None, sum(self.strata(count)[:-1])
        if self.linearisation is not None and from_gaussian:
            gaussian = self.linearisation.posterior(rows)
            noise = normal(values, len(model), len(rows), from_gaussian).double()
            drawn = (gaussian.mean[:, :, None] + gaussian.deviations(noise)).to(values.dtype)
            drawn = pad(drawn, (0, count - from_gaussian), value=math.nan)
            recorded = drawn if self.domains is None else self.domains.nearest(drawn.flatten(1)).view_as(drawn)
            start = torch.where(gaussian.missing[:, :, None], recorded.to(values.dtype), values)
        particles = complete(model.labelled, start.flatten(1), context)
        scores = model.labelled.node_log_probs(pad(particles, (0, 0, 0, 1)), context).view_as(values)
        scores, particles = scores.nan_to_num(IMPOSSIBLE).clamp(min=IMPOSSIBLE), particles.detach().view_as(values)

        def by_group(terms: Tensor) -> Tensor:
            total = terms.new_zeros(self.groups, len(rows), count, dtype=torch.float64)
            return total.scatter_add(0, self.group[:, rows, None].expand_as(terms), terms.double())

        # A missing cell's factor cancels against its proposal, but not in the gradient.
        cancelled = (scores - scores.detach()) * self.wanted[:, rows, None]
        log_weights = by_group(torch.where(values[:, :, :1].isnan(), cancelled, scores)) + log_ratio
        if gaussian is not None:
            share, is_open, points, own = (
                from_gaussian / count,
                gaussian.missing[:, :, None],
                particles,
                scores.detach(),
            )
            if (domains := self.domains) is not None:
                low, high, step = (field[:, :, None] for field in domains[:3])
                points = drawn.where(~drawn.isnan(), particles + step * (uniform(particles) - 0.5))
                is_outside = ((drawn < low - step / 2) | (drawn > high + step / 2)) & is_open
                log_weights = log_weights + by_group(is_outside * IMPOSSIBLE)
                own = own.masked_fill(
                    domains.is_apart(particles.flatten(1)).view_as(own), -IMPOSSIBLE
                )  # g is never there
            odds = by_group(gaussian.log_densities(points) - own * is_open)
            log_weights = log_weights - (odds + math.log(share)).logaddexp(odds.new_tensor(math.log(1 - share)))
        log_weights = log_weights.nan_to_num(IMPOSSIBLE).clamp(min=IMPOSSIBLE)
        return torch.cat([particles.nan_to_num(0, 0, 0), labels[None]]), log_weights


def independent_groups(model: Factorisation, wanted: Tensor, observed: Tensor) -> Tensor:
    """(variables, rows): each factor's group in its row, from 0. Two factors that read one `wanted` cell share a group.

    A factor that reads none is a constant, and joins group 0.
    """
    parents, children = np.array(model.layout.structure.edges, dtype=np.int64).reshape(-1, 2).T
    is_wanted, counts = wanted.T.cpu().numpy(), (wanted | observed).T.cpu().numpy()
    row, edge = (is_wanted[:, parents] & counts[:, children]).nonzero()
    ends = row * len(model) + parents[edge], row * len(model) + children[edge]
    graph = coo_array((np.ones(len(edge), bool), np.array(ends, dtype=np.int32)), (is_wanted.size,) * 2)
    label = connected_components(graph, directed=False)[1].reshape(is_wanted.shape)
    # Labels rise with each component's first vertex, so those of one row are consecutive.
    is_group = np.zeros(is_wanted.size, bool)
    is_group[label[is_wanted]] = True
    earlier = is_group.cumsum() - is_group
    return index(((earlier[label] - earlier[label[:, :1]]) * is_group[label]).T, wanted.device).contiguous()


@torch.no_grad()
def _component_proposal(model: Factorisation, evidence: Evidence) -> Tensor:
    """(rows, components) log-probabilities: mostly the tempered posterior given one completion, partly the prior."""
    assert model.log_weights is not None
    context = model.with_component(evidence.context, model.draw_components(evidence.rows))
    rough = pad(complete(model.labelled, evidence.values, context), (0, 0, 0, 1))
    joint = model.log_joint(rough, evidence.context).nan_to_num(IMPOSSIBLE, neginf=IMPOSSIBLE).T
    return (0.7 * (joint / 2).softmax(1) + 0.3 * model.log_weights.exp()).clamp(min=1e-30).log()
