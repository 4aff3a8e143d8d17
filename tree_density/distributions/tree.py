"""`TreeDistribution`: the Pyro distribution that a model returns."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro.util import ignore_jit_warnings
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..data.sources import dense_parts, is_sparse
from ..evaluation.batches import flatten
from ..evaluation.entropy import exact_entropy
from ..evaluation.factorisation import Factorisation
from ..evaluation.sampling import draw
from ..evaluation.support import RowSupport
from ..queries.errors import Tolerance
from ..queries.event import Event
from ..queries.query import Query
from ..queries.surprise import surprise
from ..randomness import normal
from ..schema import Schema, Summary
from ..structure import Structure
from ..tensors import as_tensor, is_transformed, recomputed, whole_number
from .conditioned import ConditionedDistribution
from .copying import Copyable
from .estimates import settle
from .sites import sample_sites
from .transform import TreeTransform


class TreeDistribution(Copyable, dist.TorchDistribution):
    r"""The density :math:`f(x) = \prod_i f_i(x_i \mid x_{pa(i)})`, as returned by calling a `TreeDensity`.

    Its event shape is `(variables,)`, and its batch shape is that of the context. It is a cheap view of
    the model's parameters: call the model again after they change.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    tolerance: Tolerance | None = None

    def __init__(
        self, factorisation: Factorisation, context: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        self.factorisation, self.context = factorisation, context
        self.has_rsample = factorisation.layout.schema.is_smooth and factorisation.log_weights is None
        batch_shape = torch.Size() if context is None else context.shape[:-1]
        super().__init__(batch_shape, torch.Size([len(factorisation)]), validate_args=validate_args)

    def __repr__(self) -> str:
        return f"TreeDistribution(batch_shape={tuple(self.batch_shape)}, {self.structure})"

    @property
    def structure(self) -> Structure:
        return self.factorisation.layout.structure

    @constraints.dependent_property(event_dim=1)
    def support(self) -> RowSupport:
        return RowSupport(self.factorisation.layout.schema)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "TreeDistribution":  # type: ignore[override]
        new = copy.copy(self)
        new._batch_shape = torch.empty(self.batch_shape, device="meta").expand(tuple(batch_shape)).shape
        return new

    def rows(self, x: Any) -> tuple[Tensor, bool]:
        """`x` as a checked tensor of rows, and whether any cell is missing."""
        model = self.factorisation
        if hasattr(x, "columns"):
            raise TypeError("x must be a tensor or an array; for a data frame, use the model from td.fit_table")
        x = as_tensor(x, "x")  # it stays where it is, and is moved a chunk at a time
        if x.shape[-1:] != self.event_shape:
            raise ValueError(f"x must have {len(model)} columns, but has shape {tuple(x.shape)}")
        if not x.numel():
            return x, False
        # A bad code would read the wrong cell of a table, so codes are checked even without validation.
        schema = model.layout.schema
        if (self._validate_args or len(schema.discrete)) and not torch.jit.is_tracing():
            summary = Summary(matrix := x.reshape(-1, len(model)))
            schema.check(matrix, "x", summary, allow_missing=True)
            return x, bool(summary.has_missing.any())
        with ignore_jit_warnings():
            return x, bool(x.detach().max().isnan())

    def log_prob(self, value: Any) -> Tensor:
        """The log-density of each row of `value`. Its NaN cells are summed or integrated out."""
        if is_sparse(value) and not self.batch_shape:
            return torch.cat([self.log_prob(chunk) for chunk in dense_parts(value)])
        value, has_missing = self.rows(value)
        if has_missing:
            with ignore_jit_warnings():
                query = Query(self.factorisation, value, self.context, self.tolerance)
                shape, scores = query.shape, query.log_evidence()
        else:
            shape, rows, context = flatten(value, self.context)
            scores = self.factorisation.log_prob(rows, context)
        return scores.view(shape).expand(torch.broadcast_shapes(shape, self.batch_shape))

    def log_prob_of(self, event: Event) -> Tensor:
        """The log-probability of an event, for each row of its bounds."""
        return self._given_nothing().log_prob_of(event)

    def log_prob_between(self, low: Any, high: Any) -> Tensor:
        """log P(low <= X <= high), for each row of bounds. NaN leaves a side open."""
        return self.log_prob_of(Event(low, high))

    def condition(self, x: Any) -> ConditionedDistribution:
        """The distribution of whole rows, given an `Event` or the cells of `x` that are not NaN, and batched alike."""
        if isinstance(x, Event):
            return self._given_nothing().condition(x)
        return ConditionedDistribution(self, self.rows(x)[0]).checked()

    def surprise(self, x: Any) -> Tensor:
        """For each cell of `x`, -log P(a value at most as likely | the rest of its row). A missing cell has NaN."""
        shape, rows, context = flatten(self.rows(x)[0], self.context)
        return surprise(self.factorisation, rows, context, self.tolerance is not None).view(*shape, rows.shape[1])

    def component_probabilities(self, x: Any) -> Tensor:
        """(..., components): each row's posterior over a mixture's components. The rows may have missing cells."""
        model, (x, has_missing) = self.factorisation, self.rows(x)
        if has_missing or model.log_weights is None:
            query = self.condition(x).query
            joint = model.loc.new_zeros(1, query.shape.numel()) if model.log_weights is None else query.log_joint()
            return joint.T.softmax(1).view(*query.shape, len(joint))
        shape, rows, context = flatten(x, self.context)

        def posterior(chunk_rows: Tensor, features: Tensor | None) -> Tensor:
            return model.log_joint(model.columns(chunk_rows), model.context_columns(features)).T.softmax(1)

        chunks = model.chunks(rows, context)
        posteriors = [recomputed(posterior, *chunk, if_=len(chunks) > 4) for chunk in chunks]
        return torch.cat(posteriors).view(*shape, model.layout.components)

    def component(self, number: Any) -> "TreeDistribution":
        """A mixture's component as a distribution of its own. A tensor of numbers gives a batch."""
        model = self.factorisation
        labels = as_tensor(number, "the component").to(model.loc.device)[..., None]
        if not Schema((model.layout.components,)).is_valid(labels).all():
            raise ValueError(f"a component must be a whole number from 0 to {model.layout.components - 1}")
        if model.log_weights is None:
            return self
        shape, labels, context = flatten(labels.to(model.loc.dtype), self.context)
        context = labels if context is None else torch.cat([context, labels], 1)
        new = TreeDistribution(model.labelled, context.view(*shape, -1))
        new.tolerance = self.tolerance
        return new

    def with_tolerance(
        self, error: float, *, max_draws: int = 1 << 22, report: Callable[[float], None] | None = None
    ) -> "TreeDistribution":
        """The same distribution, allowed to answer by Monte Carlo where no exact method or quadrature serves.

        Args:
            error: The most that two standard errors may be: in nats for a score, and in standard deviations
                for a mean or a probability. A query that cannot meet it raises a `ValueError`.
            max_draws: For each row.
            report: Is called with the errors reached. With it, a query that misses gives its best answer.
        """
        if not (isinstance(error, Real) and 0 < error < math.inf):
            raise ValueError(f"the tolerance must be a positive number, not {error!r}")
        new = copy.copy(self)
        new.tolerance = Tolerance(
            float(error), whole_number(max_draws, "max_draws", least=2), report and partial(_worst, report)
        )
        return new

    def _given_nothing(self) -> ConditionedDistribution:
        return ConditionedDistribution(self, self.factorisation.loc.new_full(self.event_shape, math.nan))

    def marginal(self, variable: int) -> Distribution:
        """One variable's distribution: a `Categorical`, a `Normal` for linear Gaussians, or else a `Marginal`."""
        return self._given_nothing().marginal(variable)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Random rows, as floats. A discrete variable's value is its code."""
        return self._draw(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Random rows that are differentiable in the parameters and the context."""
        transform, like = self.transform, self.factorisation.loc
        if like.device.type != "cpu" and not is_transformed():  # inverting a flow takes many times the launches
            return self._draw(sample_shape)
        return self._with_constants(transform(normal(like, *self.shape(torch.Size(sample_shape)))))

    def _draw(self, sample_shape: Sequence[int]) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        _, _, context = flatten(self.factorisation.loc.new_empty(*shape[:-1], 0), self.context)
        return self._with_constants(draw(self.factorisation, math.prod(shape[:-1]), context).view(shape))

    def _with_constants(self, rows: Tensor) -> Tensor:
        model = self.factorisation
        if not len(model.layout.schema.continuous):
            return rows
        return torch.where(model.constant, model.loc[: len(model)], rows)

    def entropy(self, *, num_samples: int | None = None, return_error: bool = False) -> Any:
        """h(f) in nats: exact for tables and linear Gaussians, and otherwise as in `cross_entropy`."""
        exact = exact_entropy(self.factorisation, self.context)
        if exact is not None:
            exact = exact.to(self.factorisation.loc.dtype).expand(self.batch_shape)
        return settle(exact, self, lambda x: -self.log_prob(x), num_samples, return_error)

    @property
    def mean(self) -> Tensor:
        if self.factorisation.is_linear:
            return self._with_constants(self.transform(self.factorisation.loc.new_zeros(self.shape())))
        return self._given_nothing().mean

    @property
    def variance(self) -> Tensor:
        return self._given_nothing().variance

    @property
    def mode(self) -> Tensor:
        """The most probable whole row."""
        return self.mean if self.factorisation.is_linear else self._given_nothing().mode

    @property
    def transform(self) -> TreeTransform:
        """The bijection from `base_dist` to this distribution. No variable may have levels, a grid or atoms."""
        if not self.factorisation.layout.schema.is_smooth or self.factorisation.log_weights is not None:
            raise NotImplementedError(
                "discrete variables, grids, atoms and mixtures cannot be reparameterised; use sample()"
            )
        return TreeTransform(self.factorisation, self.context)

    @property
    def base_dist(self) -> dist.TorchDistribution:
        """Standard normal noise, in the shape of this distribution."""
        return dist.Normal(self.factorisation.loc.new_zeros(self.shape()), 1.0).to_event(1)

    def sample_sites(self, names: Sequence[str] | None = None) -> Tensor:
        """Draw a row with one `pyro.sample` site for each variable, by default `x0`, `x1` and so on.

        Then `poutine.condition`, `poutine.do`, enumeration and `render_model` act on single variables.
        A mixture has one more site, `component`.
        """
        if (log_weights := self.factorisation.log_weights) is not None:
            return self.component(pyro.sample("component", dist.Categorical(logits=log_weights))).sample_sites(names)
        return sample_sites(self.factorisation, self.context, names)


def _worst(report: Callable[[float], None], errors: Tensor) -> None:
    report(float(errors.max()))
