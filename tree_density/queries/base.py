"""What every engine is given, and what it answers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..evaluation.factorisation import Factorisation
from ..inference.states import IMPOSSIBLE
from ..randomness import replayable

_ROUNDING = 4 * torch.finfo(torch.float32).eps


class NeedsTolerance(NotImplementedError, ValueError):
    """A query that only Monte Carlo can answer."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}; call with_tolerance(error) on the distribution to allow a Monte Carlo answer")
        self.reason = reason


class Evidence(NamedTuple):
    """Standardised rows with NaN in missing cells. Those of one context are adjacent, and equally many."""

    values: Tensor
    """(variables, rows)."""
    contexts: Tensor | None
    """(features, contexts)."""
    bounds: Tensor | None = None
    """(2, variables, rows): the ends of an `Event`'s ranges, which are infinite where they are open."""
    sets: Tensor | None = None
    """(variables, members): its sets, padded with NaN."""
    shares: Tensor | None = None
    """(rows,): the share of its row that each holds, where the rows are a mixture's components."""

    @property
    def rows(self) -> int:
        return self.values.shape[1]

    @property
    def run(self) -> int:
        """How many rows share each context."""
        return self.rows // (1 if self.contexts is None else self.contexts.shape[1])

    @property
    def context(self) -> Tensor | None:
        """(features, rows)."""
        return None if self.contexts is None else self.contexts.repeat_interleave(self.run, 1)

    @property
    def filled(self) -> Tensor:
        """Columns for `Term.read`, with zeros in the missing cells."""
        return pad(self.values.masked_fill(self.values.isnan(), 0), (0, 0, 0, 1))

    @property
    def is_restricted(self) -> Tensor:
        """The missing cells that have a range or a set."""
        if self.bounds is None or self.sets is None:
            return torch.zeros_like(self.values, dtype=torch.bool)
        return self.values.isnan() & (self.bounds.isfinite().any(0) | ~self.sets[:, :1].isnan())

    @property
    def is_given(self) -> Tensor:
        return ~self.values.isnan() | self.is_restricted

    def allows(self, nodes: Tensor, rows: Tensor, points: Tensor) -> Tensor:
        """Whether (..., points) values of the cells at `nodes` and `rows` are in the event."""
        assert self.bounds is not None and self.sets is not None
        is_other, nodes = nodes[..., None] >= len(self.values), nodes.clamp(max=len(self.values) - 1)
        (low, high), sets = self.bounds[:, nodes, rows, None], self.sets[nodes][..., None, :]
        reach = _ROUNDING * points.abs().nan_to_num(0, 0, 0)
        is_member = ((points[..., None] - sets).abs() <= reach[..., None]).any(-1) | sets[..., 0].isnan()
        return ((points + reach >= low) & (points - reach <= high) & is_member) | is_other

    def log_allowed(self, nodes: Tensor, codes: Tensor) -> Tensor:
        """(nodes, codes, rows): 0 where a variable's (nodes, codes) are in the event, and otherwise `IMPOSSIBLE`."""
        rows = torch.arange(self.rows, device=nodes.device)
        return (~self.allows(nodes[:, None], rows, codes[:, None]) * IMPOSSIBLE).mT

    def under(self, model: Factorisation, labels: Tensor) -> "Evidence":
        """The rows under each of a mixture's components `labels` in turn."""
        contexts = self.values.new_empty(0, 1) if self.contexts is None else self.contexts
        labelled = model.with_component(contexts.repeat(1, len(labels)), labels.repeat_interleave(contexts.shape[1]))
        bounds = None if self.bounds is None else self.bounds.repeat(1, 1, len(labels))
        return Evidence(self.values.repeat(1, len(labels)), labelled, bounds, self.sets)

    def select(self, rows: Tensor) -> "Evidence":
        is_shared = self.contexts is None or self.contexts.shape[1] == 1
        contexts = self.contexts if is_shared else self.contexts[:, rows // self.run]  # type: ignore[index]
        bounds, shares = (None if each is None else each[..., rows] for each in (self.bounds, self.shares))
        return Evidence(self.values[:, rows], contexts, bounds, self.sets, shares)


class Atoms(NamedTuple):
    """The marginals of some cells, as weighted points. A discrete cell's points are codes."""

    cells: Tensor
    """(cells,): positions in the flattened (variables, rows) matrix."""
    points: Tensor
    """(cells, points), and so are the masses."""
    masses: Tensor
    edges: Tensor | None = None
    """(cells, points, 2): the stretch over which each mass is spread, if that is known."""


class Engine:
    """Works on a block of rows at a time, in standardised units."""

    cost: int
    """About how many floats one row needs, or one draw of it."""
    context_cost = 0
    """Likewise for one context."""
    least_block = 1 << 21
    draws_directly = True
    """Whether its draws come straight from the posterior, with no weights and no Markov chain."""
    is_traceable = False
    """Whether its operations are the same whichever cells are missing."""
    is_heavy = False
    """Whether autograd would keep far more than the rows themselves."""
    is_dear = False
    """Whether a row costs so much that a mixture should pass over its unlikely components."""

    def __init__(self, model: Factorisation) -> None:
        self.model = model
        # Each level of a sweep has a fixed cost, so a deep structure needs larger blocks to stay linear.
        self.block_cells = min(
            1 << 25, max(self.least_block, 1 << 13 << max(model.layout.structure.depths).bit_length())
        )

    @property
    def row_cost(self) -> int:
        """Like `cost`, but in all rather than at one time."""
        return self.cost

    def coarse(self) -> "Engine":
        """A faster engine, if there is one, that need only find where the mass lies."""
        return self

    def screening(self) -> "Engine":
        """A faster engine, if there is one, that need only tell which of a mixture's components are unlikely."""
        return self.coarse()

    def repeatable(self, answer: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`answer`, such that a backward pass that repeats it gets the same result."""
        return answer if self.draws_directly else replayable(answer)

    def log_evidence(self, evidence: Evidence) -> Tensor:
        """(rows,): the log-density of the observed cells."""
        raise NotImplementedError

    def log_joint(self, evidence: Evidence) -> Tensor:
        """In a mixture, (components, rows): the log-density of each component with the observed cells."""
        raise NotImplementedError

    def marginals(self, evidence: Evidence, node: int | None) -> Iterator[Atoms]:
        """Atoms that give every missing cell's mean and variance, or those of one `node` with its quantiles too.

        A cell may come several times. Its masses are then added, and need not sum to 1.
        """
        raise NotImplementedError

    def sample(self, evidence: Evidence, count: int) -> Tensor:
        """(variables, rows, count) whole rows."""
        raise NotImplementedError

    def mode(self, evidence: Evidence) -> Tensor:
        """(variables, rows): the most probable whole rows."""
        raise NotImplementedError


def has_evidence_below(model: Factorisation, marked: Tensor) -> Tensor:
    """Which (variables, rows) cells are `marked` or have a marked descendant. The others integrate to 1."""
    counts = marked.cpu().int()  # one transfer costs an accelerator less than a launch for each depth
    for parents, children in map(torch.from_numpy, model.layout.edges_by_depth):
        counts.index_add_(0, parents, counts[children].clamp_(max=1))
    return (counts > 0).to(marked.device)
