"""The support of a row of continuous and discrete variables, and of one of its cells."""

from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints, transform_to
from torch.nn.functional import logsigmoid

from ..domain import Domain, Domains
from ..schema import Schema


class RowSupport(constraints.Constraint):
    """Vectors whose cells are each a number in its declared domain, a valid code, or NaN for a missing value."""

    event_dim = 1

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.is_discrete = all(
            schema.domains and (domain := schema.domains[node]) and domain.step for node in schema.continuous
        )
        super().__init__()

    @cached_property
    def _declared(self) -> Domains:
        return Domains.of([d if d and not d.is_inferred else Domain() for d in self.schema.domains], "cpu")

    def check(self, value: Tensor) -> Tensor:
        is_valid = self.schema.is_valid(value)
        if self.schema.domains:
            columns = value.detach().reshape(-1, value.shape[-1]).T.double()
            is_valid = is_valid & self._declared.to(value.device).contains(columns).T.reshape(value.shape)
        return (is_valid | value.isnan()).all(-1)

    def __repr__(self) -> str:
        return f"RowSupport(continuous={len(self.schema.continuous)}, discrete={len(self.schema.discrete)})"


class _CellSupport(constraints.Constraint):
    """Numbers with a grid or point masses, which none of torch's constraints describes."""

    def __init__(self, domain: Domain) -> None:
        self.domain, self.row = domain, RowSupport(Schema((0,), (domain,)))
        self.is_discrete = self.row.is_discrete
        super().__init__()

    def check(self, value: Tensor) -> Tensor:
        return self.row.check(value[..., None])

    def __repr__(self) -> str:
        return f"CellSupport({self.domain})"


def cell_support(schema: Schema, node: int) -> constraints.Constraint:
    """Of one variable that is a number."""
    domain = (schema.domains and schema.domains[node]) or Domain()
    if not domain.is_continuous:
        return _CellSupport(domain)
    if domain.high is None:
        return constraints.real if domain.low is None else constraints.greater_than_eq(domain.low)
    return constraints.less_than(domain.high) if domain.low is None else constraints.interval(domain.low, domain.high)


class _ToBounds(Transform):
    """Increasing in each cell: a sigmoid between two bounds, an exponential from one, and otherwise the identity."""

    domain, bijective = constraints.real_vector, True

    def __init__(self, support: RowSupport, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.codomain, self.bounds = support, support.schema.domains_of(range(len(support.schema)), "cpu")[:2]

    def with_cache(self, cache_size: int = 1) -> "_ToBounds":
        return _ToBounds(self.codomain, cache_size)  # type: ignore[arg-type]

    def _sides(self, like: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The bounds, with 0 for none, and whether each is there."""
        low, high = (bound[:, 0].to(like) for bound in self.bounds)
        return low.nan_to_num(0, 0, 0), high.nan_to_num(0, 0, 0), low.isfinite(), high.isfinite()

    def _call(self, x: Tensor) -> Tensor:
        low, high, has_low, has_high = self._sides(x)
        sign = has_low.int() - has_high.int()
        from_one = low + high + sign * (sign * x).exp()
        return torch.where(has_low & has_high, low.lerp(high, x.sigmoid()), from_one.where(sign != 0, x))

    def _inverse(self, y: Tensor) -> Tensor:
        (low, high, has_low, has_high), tiny = self._sides(y), torch.finfo(y.dtype).tiny
        above, below = (y - low).where(has_low, 1).clamp(min=tiny), (high - y).where(has_high, 1).clamp(min=tiny)
        return torch.where(has_low | has_high, above.log() - below.log(), y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        low, high, has_low, has_high = self._sides(x)
        between = (high - low).abs().log() + logsigmoid(x) + logsigmoid(-x)
        return torch.where(has_low & has_high, between, (has_low.int() - has_high.int()) * x).sum(-1)


@biject_to.register(RowSupport)
@transform_to.register(RowSupport)
@biject_to.register(_CellSupport)
@transform_to.register(_CellSupport)
def _from_unconstrained(support: RowSupport | _CellSupport) -> Transform:
    if isinstance(support, _CellSupport) or not support.schema.is_smooth:
        raise NotImplementedError("a distribution with discrete variables, grids or atoms has no unconstrained form")
    return _ToBounds(support) if support.schema.domains else biject_to(constraints.real_vector)
