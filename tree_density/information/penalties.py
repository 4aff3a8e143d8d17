"""What an edge pays for its parameters."""

import math
from typing import Literal

Penalty = Literal["auto", "aic", "bic", "none"]


def charge_for(penalty: Penalty, count: float) -> float:
    """What one degree of freedom costs, in nats a row.

    `"auto"` starts from Akaike's charge, with which a gain estimates that on new rows (Stone, 1977). It departs
    from it for sparse tables (`leave_one_out.py`) and for the best of many pairs (`search/multiplicity.py`).
    """
    charges = {"auto": 1.0, "aic": 1.0, "bic": math.log(max(count, 2)) / 2, "none": 0.0}
    if penalty not in charges:
        raise ValueError(f'penalty must be "auto", "aic", "bic" or "none", not {penalty!r}')
    return charges[penalty] / count
