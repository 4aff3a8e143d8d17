"""One column's distribution, in the column's own terms."""

import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from .columns import Category, Number

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


class Levels(dict[Any, Any]):
    """Each level's probability. If the levels have an order, a number's keys can be looked up as well.

    Those are `"mean"`, `"std"` and `"quantiles"`. They are not among its items, which sum to 1.
    """

    def __init__(self, column: Category, probabilities: np.ndarray) -> None:
        shares = probabilities[: len(column.template)] / probabilities[: len(column.template)].sum()
        super().__init__(zip(column.levels, shares.tolist(), strict=True))
        self.summary: dict[str, Any] = {}
        if (scores := column.scores) is not None and not pa.types.is_temporal(column.template.type):
            mean, order = float(shares @ scores), scores.argsort()
            quantiles = column.decode(order[shares[order].cumsum().searchsorted(QUANTILES)]).to_pylist()
            self.summary = _summary(mean, float(shares @ (scores - mean) ** 2) ** 0.5, quantiles)

    def __missing__(self, key: Any) -> Any:
        return self.summary[key]


def of_number(column: Number, marginal: Any, cell: pa.Array | None) -> dict[str, Any]:
    """`cell` is the column's value, if it was given."""
    if cell is not None:
        values, spread = column.floats(cell).repeat(1 + len(QUANTILES)), 0.0
    else:
        points = column.exact(marginal.icdf(QUANTILES).cpu().numpy())
        values = np.append(column.units.from_core(marginal.mean.cpu().numpy()), points)
        spread = float(marginal.variance.double().sqrt()) * column.units.unit
    mean, *quantiles = (column.from_floats(values) if column.is_time else values).tolist()
    return _summary(mean, datetime.timedelta(seconds=spread) if column.is_time else spread, quantiles)


def _summary(mean: Any, std: Any, quantiles: list[Any]) -> dict[str, Any]:
    return {"mean": mean, "std": std, "quantiles": dict(zip(QUANTILES, quantiles, strict=True))}
