"""`ConditionedDistribution`: whole rows, given some of their cells, or an event."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..evaluation.factorisation import Factorisation
from ..evaluation.support import RowSupport
from ..factors.table import Table
from ..queries.errors import Tolerance
from ..queries.event import EmptyEvent, Event
from ..queries.query import Query
from ..tensors import whole_number
from .copying import Categorical, Copyable, Normal
from .marginal import Marginal


class Joint(Protocol):
    """What is conditioned: a `TreeDistribution`."""

    factorisation: Factorisation
    context: Tensor | None
    tolerance: Tolerance | None

    @property
    def batch_shape(self) -> torch.Size: ...

    def rows(self, x: Any) -> tuple[Tensor, bool]: ...

    def log_prob(self, value: Any) -> Tensor: ...

    def with_tolerance(self, error: float) -> "Joint": ...


class ConditionedDistribution(Copyable, dist.TorchDistribution):
    """What `TreeDistribution.condition(x)` returns. Its batch shape is that of the rows of x.

    Its draws, mean and mode hold the given cells as they are.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}

    def __init__(self, joint: Joint, evidence: Tensor, event: Event | None = None) -> None:
        self.joint, self.event, evidence = joint, event, evidence.to(joint.factorisation.loc.device)
        query = self._query(evidence, event)
        shape = torch.Size(np.broadcast_shapes(query.shape, joint.batch_shape))  # torch's own imports SymPy
        self.evidence, self.has_rsample = evidence.expand(*shape, -1), joint.factorisation.is_linear and event is None
        self.query = query if shape == query.shape else self._query(self.evidence, event)
        super().__init__(shape, evidence.shape[-1:], validate_args=False)

    def _query(self, x: Tensor, event: Event | None) -> Query:
        return Query(self.joint.factorisation, x, self.joint.context, self.joint.tolerance, event)

    def __repr__(self) -> str:
        return f"ConditionedDistribution(batch_shape={tuple(self.batch_shape)}, {self.query.model.layout.structure})"

    def checked(self) -> "ConditionedDistribution":
        """Refuse evidence of probability zero, which needs an event, a declared domain or a table with zeros."""
        self.query.model.layout.schema.check_domains(self.evidence.detach().reshape(-1, self.evidence.shape[-1]), "x")
        tables = (term.factor for term in self.joint.factorisation.terms if isinstance(term.factor, Table))
        if self.event is not None and len(found := self.query.contradictions().nonzero()):
            raise EmptyEvent(int(found[0, 1]), f"has no possible value in the evidence of row {int(found[0, 0])}")
        if self.event is not None or any(table.logits.isneginf().any() for table in tables):
            query = self._query(self.evidence, self.event)
            query.tolerance = Tolerance(math.inf, 1 << 12, lambda _: None)
            with torch.no_grad():
                is_impossible = query.log_evidence().isneginf()
            if is_impossible.any():
                row = int(is_impossible.byte().argmax())
                raise ValueError(f"the evidence in row {row} has probability zero, so it has no conditional")
        return self

    @constraints.dependent_property(event_dim=1)
    def support(self) -> constraints.Constraint:
        return RowSupport(self.query.model.layout.schema)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "ConditionedDistribution":  # type: ignore[override]
        new = ConditionedDistribution(self.joint, self.evidence.expand(*batch_shape, -1), self.event)
        new.has_rsample = self.has_rsample
        return new

    def with_tolerance(self, error: float, **options: Any) -> "ConditionedDistribution":
        """As for a `TreeDistribution`."""
        return ConditionedDistribution(self.joint.with_tolerance(error, **options), self.evidence, self.event)

    def _merged(self, x: Any) -> tuple[Tensor, Tensor]:
        """The cells of both `x` and the evidence, and which rows disagree on one."""
        x = self.joint.rows(x)[0].to(self.evidence.device)
        try:
            is_given = ~torch.broadcast_tensors(self.evidence, x)[0].isnan()
        except RuntimeError:
            shapes = tuple(x.shape), tuple(self.evidence.shape)
            raise ValueError("rows of shape {} do not match evidence of shape {}".format(*shapes)) from None
        dtype = self.query.loc.dtype
        differs = is_given & ~x.isnan() & (x.to(dtype) != self.evidence.to(dtype))
        return torch.where(is_given, self.evidence, x), differs.any(-1)

    def condition(self, x: Any) -> "ConditionedDistribution":
        """Given the cells of `x` as well, or an `Event`."""
        if isinstance(x, Event):
            return ConditionedDistribution(self.joint, self.evidence, self._with(x)).checked()
        rows, differs = self._merged(x)
        if differs.any():
            raise ValueError("x contradicts the earlier evidence, so together they have probability zero")
        return ConditionedDistribution(self.joint, rows, self.event).checked()

    def _with(self, event: Event) -> Event:
        if not isinstance(event, Event):
            raise TypeError(f"event must be a td.Event, not {type(event).__name__}")
        event = event.checked(self.query.model.layout.schema)
        return event if self.event is None else self.event & event

    def log_prob_of(self, event: Event) -> Tensor:
        """The log-probability of an event, given the evidence."""
        query = self._query(self.evidence, self._with(event))
        scores = query.log_evidence().view(query.shape)
        if self.event is not None or not self.evidence.isnan().all():
            scores = scores - self.query.log_evidence().view(self.batch_shape)
        return scores - scores.detach().clamp(min=0)  # an estimate can pass 1

    def log_prob_between(self, low: Any, high: Any) -> Tensor:
        """As for a `TreeDistribution`."""
        return self.log_prob_of(Event(low, high))

    def log_prob(self, value: Any) -> Tensor:
        """The log-density of the cells that were not given. A row that contradicts a given cell has -inf."""
        rows, differs = self._merged(value)
        if self.event is None:
            scores = self.joint.log_prob(rows)
        else:
            scores = (query := self._query(rows, self.event)).log_evidence().view(query.shape)
        return (scores - self.query.log_evidence().view(self.batch_shape)).masked_fill(differs, -math.inf)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.query.sample(math.prod(sample_shape)).view(self.shape(torch.Size(sample_shape)))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """For linear Gaussians: differentiable in the parameters, the context and the given cells."""
        if not self.joint.factorisation.is_linear or self.event is not None:
            raise NotImplementedError("only linear Gaussians have differentiable conditional draws; use sample()")
        return self.query.sample(math.prod(sample_shape)).view(self.shape(torch.Size(sample_shape)))

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        return self.query.moments()

    @cached_property
    def _probabilities(self) -> Sequence[Tensor]:
        return self.query.probabilities(None).unbind()

    @property
    def mean(self) -> Tensor:
        return self._moments[0].reshape(self.shape())

    @property
    def variance(self) -> Tensor:
        return self._moments[1].reshape(self.shape())

    @property
    def mode(self) -> Tensor:
        """The most probable whole row, which need not hold each variable's most probable value."""
        with torch.no_grad():
            return self.query.mode().reshape(self.shape())

    @torch.no_grad()
    def best_values(self) -> Tensor:
        """To fill rows: each discrete cell's most probable level, and each other's mean.

        It is quicker than `mean`: grids are coarse, and a tolerance is in units of the column's spread.
        """
        return self.query.on_coarse_grids().best_values()[0].reshape(self.shape())

    def marginal(self, variable: int) -> Distribution:
        """One variable's distribution: a `Categorical`, a `Normal` for linear Gaussians, or else a `Marginal`."""
        model = self.joint.factorisation
        schema, node = model.layout.schema, whole_number(variable, "variable")
        if node >= len(schema):
            raise ValueError(f"variable {node} is out of range for {len(schema)} variables")
        if levels := schema.levels[node]:
            probabilities = self.query.probabilities(node)[0] if len(schema.continuous) else self._probabilities[node]
            return Categorical(probabilities[:levels].T.reshape(*self.batch_shape, levels), validate_args=False)
        if model.is_linear and self.event is None:
            tiny = torch.finfo(model.loc.dtype).tiny  # a given cell has no spread
            return Normal(self.mean[..., node], self.variance[..., node].clamp(min=tiny).sqrt())
        return Marginal(self.query, node, self.log_prob)
