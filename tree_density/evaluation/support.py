"""The support of a row of continuous and discrete variables."""

from torch import Tensor
from torch.distributions import Transform, biject_to, constraints, transform_to

from ..schema import Schema


class RowSupport(constraints.Constraint):
    """Vectors whose cells are each a finite number, a valid code, or NaN for a missing value."""

    event_dim = 1

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.is_discrete = not len(schema.continuous)
        super().__init__()

    def check(self, value: Tensor) -> Tensor:
        return (self.schema.is_valid(value) | value.isnan()).all(-1)

    def __repr__(self) -> str:
        return f"RowSupport(continuous={len(self.schema.continuous)}, discrete={len(self.schema.discrete)})"


@biject_to.register(RowSupport)
@transform_to.register(RowSupport)
def _from_unconstrained(support: RowSupport) -> Transform:
    if len(support.schema.discrete):
        raise NotImplementedError("a distribution with discrete variables has no unconstrained form")
    return biject_to(constraints.real_vector)
