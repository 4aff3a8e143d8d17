"""What each variable is: continuous, or discrete with K levels."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .domain import Domain, Domains
from .rules import Rule, as_bounds
from .structure import Edge
from .tensors import index, per_chunk, spans, whole_number

MAX_LEVELS = 1024
MAX_CELLS = 1 << 20  # of one table
LARGEST_FLOAT_CODE = 20

Discrete = Iterable[int] | Mapping[int, int] | None
DomainsArgument = Domain | Mapping[int, Domain] | None


@dataclass(frozen=True)
class Schema:
    """The number of levels of each variable, with 0 for a continuous one."""

    levels: tuple[int, ...]
    domains: tuple[Domain | None, ...] = ()
    """For each variable, or empty if none has one. A discrete variable with a domain is ordered."""
    rules: tuple[Rule, ...] = ()
    """Each bounds or determines one number, given its parents."""
    arrows: tuple[Edge, ...] = ()
    """Those that the rules need. A search keeps them, and does not count them."""

    def __len__(self) -> int:
        return len(self.levels)

    @cached_property
    def array(self) -> np.ndarray:
        return np.array(self.levels, dtype=np.int64)

    @cached_property
    def discrete(self) -> np.ndarray:
        return np.flatnonzero(self.array)

    @cached_property
    def continuous(self) -> np.ndarray:
        return np.flatnonzero(self.array == 0)

    @cached_property
    def recorded(self) -> np.ndarray:
        """The variables that have a domain."""
        return np.flatnonzero([domain is not None for domain in self.domains])

    @cached_property
    def ordered(self) -> np.ndarray:
        return np.intersect1d(self.recorded, self.discrete) if self.domains else self.discrete[:0]

    @cached_property
    def numeric(self) -> "Schema":
        """With the ordered variables as numbers on their grids, which is how factors and the search read them."""
        levels = self.array.copy()
        levels[self.ordered] = 0
        return replace(self, levels=tuple(levels.tolist()))

    @cached_property
    def determined(self) -> set[int]:
        """The variables that an identity gives."""
        return {rule.node for rule in self.rules if rule.is_identity}

    @cached_property
    def periodic(self) -> list[int]:
        """The variables that are drawn with a cycle."""
        nodes = (node for node, domain in enumerate(self.domains) if domain and domain.is_periodic)
        return [node for node in nodes if node not in self.determined]

    @cached_property
    def is_smooth(self) -> bool:
        """Whether every variable is continuous, within fixed bounds if it has any."""
        return not (len(self.discrete) or self.rules) and all(
            domain is None or domain.is_continuous for domain in self.domains
        )

    def domains_of(self, variables: Iterable[int], device: torch.device | str) -> Domains:
        return Domains.of([(self.domains and self.domains[variable]) or Domain() for variable in variables], device)

    def with_domains(self, domains: DomainsArgument) -> "Schema":
        """The schema with `domains=` added. A discrete variable can only have that of its own codes."""
        found = declared_domains(len(self), domains)
        for column in self.discrete.tolist() if found else ():
            if (domain := found[column]) and domain != Domain(0, self.levels[column] - 1, step=1):
                raise ValueError(f"column {column} is listed in discrete=, so it cannot have the domain: {domain}")
        return replace(self, domains=found)

    def with_rules(
        self, rules: Iterable[Rule], earlier: Iterable[Edge] = (), missing: Sequence[float] = ()
    ) -> "Schema":
        """The schema whose numbers obey these rules. No arrow of theirs runs against the `earlier` ones."""
        rules = list(rules)
        bounds, arrows = as_bounds(rules, self._ruled_domains(rules), earlier, missing)
        return replace(self.with_bounds(bounds), arrows=arrows)

    def with_bounds(self, rules: Iterable[Rule]) -> "Schema":
        """The schema with rules that `as_bounds` gave. A determined variable keeps only its bounds and grid."""
        schema = replace(self, rules=tuple(rules))
        domains = self._ruled_domains(schema.rules)
        return schema._with_added(domains | {node: domains[node].plain for node in schema.determined})

    def _ruled_domains(self, rules: Iterable[Rule]) -> dict[int, Domain]:
        nodes = {node for rule in rules for node in rule.coefficients}
        if strays := [node for node in nodes if not 0 <= node < len(self) or self.levels[node]]:
            raise ValueError(f"a rule names column {strays[0]}, which is not a column of numbers")
        return {node: (self.domains and self.domains[node]) or Domain() for node in nodes}

    def with_order(self, columns: np.ndarray) -> "Schema":
        """The schema in which these discrete variables are ordered."""
        return self._with_added({column: Domain(0, self.levels[column] - 1, step=1) for column in columns.tolist()})

    def _with_added(self, domains: Mapping[int, Domain]) -> "Schema":
        if not domains:
            return self
        present = self.domains or (None,) * len(self)
        return replace(self, domains=tuple(domains.get(column, domain) for column, domain in enumerate(present)))

    def select(self, columns: np.ndarray) -> "Schema":
        domains = tuple(self.domains[column] for column in columns) if self.domains else ()
        return Schema(tuple(self.array[columns].tolist()), domains if any(domains) else ())

    def check_domains(self, x: Tensor, name: str, first_row: int = 0) -> None:
        """Raise an error that names the first cell outside a domain that was declared."""
        columns = [column for column in self.recorded.tolist() if not self.domains[column].is_inferred]
        domains, chosen = self.domains_of(columns, x.device), index(columns, x.device)
        for span in spans(len(x), per_chunk(len(columns), x.device)) if columns else ():
            values = x[span].index_select(1, chosen).T.double()
            if (is_outside := ~(domains.contains(values) | values.isnan())).any():
                row, place = is_outside.T.nonzero()[0].tolist()
                raise ValueError(
                    f"column {columns[place]} of {name} holds {values[place, row]:.7g} in row "
                    f"{first_row + span.start + row}, which is outside its domain: {self.domains[columns[place]]}"
                )

    @classmethod
    def declared(cls, size: int, discrete: Discrete) -> "Schema":
        """The schema that `discrete=` states. A column listed without its levels is binary."""
        levels = [0] * size
        if discrete is not None and not isinstance(discrete, Iterable):
            raise TypeError(f"discrete must list column indices or map them to levels, not be {discrete!r}")
        for key in () if discrete is None else discrete:
            column = whole_number(key, "a column index in discrete")
            if column >= size:
                raise ValueError(f"discrete names column {column}, but there are only {size} columns")
            count = discrete[key] if isinstance(discrete, Mapping) else 2
            levels[column] = whole_number(count, f"the number of levels of column {column}", least=2)
        return cls._within_limit(np.array(levels))

    @classmethod
    def _within_limit(cls, levels: np.ndarray) -> "Schema":
        column = int(levels.argmax())
        if levels[column] > MAX_LEVELS:
            raise ValueError(
                f"column {column} would have {levels[column]:,.0f} levels, and the limit is {MAX_LEVELS:,}. "
                "Drop it if it holds IDs, recode it as 0..K-1 if its codes are sparse, or treat it as a "
                "number by listing only the categorical columns in discrete="
            )
        return cls(tuple(levels.astype(np.int64).tolist()))

    def is_valid(self, x: Tensor) -> Tensor:
        """Whether each cell of `x` is a finite number, and a code where it should be."""
        levels = index(self.array, x.device)
        is_code = (x >= 0) & (x < levels) & (x == x.floor())
        return torch.where(levels > 0, is_code, x.isfinite())

    def accepts(self, summary: "Summary", allow_missing: bool) -> np.ndarray:
        """Whether each column of the summarised rows is valid."""
        codes = self.discrete
        low = summary.low if summary.x.is_signed() else np.zeros(len(self))
        valid = (low > -np.inf) & (summary.high < np.inf) & (allow_missing | ~summary.has_missing)
        valid[codes] &= (low[codes] >= 0) & (summary.high[codes] < self.array[codes])
        valid[codes] &= summary.is_whole(codes)
        return valid

    def check(
        self,
        x: Tensor,
        name: str = "x",
        summary: "Summary | None" = None,
        allow_missing: bool = False,
        first_row: int = 0,
    ) -> None:
        """Raise an error that names the first cell of the matrix `x` that is not valid."""
        if (valid := self.accepts(summary or Summary(x), allow_missing)).all():
            return
        column = int(valid.argmin())
        cells = x[:, column]
        row = int((Schema((self.levels[column],)).is_valid(cells) | (cells.isnan() & allow_missing)).byte().argmin())
        value = cells[row].item()
        if np.isnan(value):
            advice = "it cannot have missing cells, so fill them, or make the column a variable"
        elif np.isinf(value):
            advice = "use NaN for a missing value" if allow_missing else "every value must be finite"
        else:
            advice = (
                f"its codes are the whole numbers 0..{self.levels[column] - 1}. "
                "If it is not categorical, list only the columns that are in discrete="
            )
        raise ValueError(f"column {column} of {name} holds {value} in row {first_row + row}; {advice}")


class Summary:
    """The range of each column of a matrix, and whether it has missing cells or only whole numbers, found on request.

    A column with no observed cell ranges from inf to -inf.
    """

    def __init__(self, x: Tensor) -> None:
        self.x = x.detach()
        self._checked = np.full(x.shape[1], not x.is_floating_point())
        self._whole = np.ones(x.shape[1], dtype=bool)

    @cached_property
    def _high_or_nan(self) -> np.ndarray:
        return _reduce(self.x, torch.amax)

    @cached_property
    def has_missing(self) -> np.ndarray:
        return np.isnan(self._high_or_nan)

    @cached_property
    def low(self) -> np.ndarray:
        return self._of_observed(torch.amin, math.inf) if self.has_missing.any() else _reduce(self.x, torch.amin)

    @cached_property
    def high(self) -> np.ndarray:
        return self._of_observed(torch.amax, -math.inf) if self.has_missing.any() else self._high_or_nan

    def _of_observed(self, extreme: Callable[[Tensor, int], Tensor], neutral: float) -> np.ndarray:
        chunks = self.x.split(per_chunk(self.x.shape[1], self.x.device))
        return _reduce(
            torch.stack([extreme(chunk.nan_to_num(neutral, math.inf, -math.inf), 0) for chunk in chunks]), extreme
        )

    def is_whole(self, columns: np.ndarray) -> np.ndarray:
        pending = columns[~self._checked[columns]]
        if len(pending):
            x = self.x
            chosen = slice(None) if len(pending) == x.shape[1] else index(pending, x.device)
            fractions = x.new_zeros(len(pending))
            for span in spans(len(x), per_chunk(len(pending), x.device)):
                fractions += x[span, chosen].frac().abs_().nan_to_num_(0).sum(0)
            self._whole[pending] = (fractions == 0).cpu().numpy()
            self._checked[pending] = True
        return self._whole[columns]


def _reduce(x: Tensor, extreme: Callable[[Tensor, int], Tensor]) -> np.ndarray:
    if x.is_contiguous() and len(x) > 1024:
        # Reductions are vectorised only along long rows, so lay 128 rows side by side.
        folded = len(x) // 128
        x = torch.cat([x[128 * folded :], extreme(x[: 128 * folded].view(folded, -1), 0).view(128, -1)])
    return extreme(x, 0).cpu().double().numpy()


def declared_domains(size: int, domains: DomainsArgument) -> tuple[Domain | None, ...]:
    """`domains=`, as `Schema.domains`."""
    if not isinstance(domains, Domain | Mapping | None):
        raise TypeError(f"domains must be a td.Domain, or map column indices to them, not {domains!r}")
    found = [domains.checked(0) if isinstance(domains, Domain) else None] * size
    for key, domain in domains.items() if isinstance(domains, Mapping) else ():
        if (column := whole_number(key, "a column index in domains")) >= size:
            raise ValueError(f"domains names column {column}, but there are only {size} columns")
        if not isinstance(domain, Domain):
            raise TypeError(f"the domain of column {column} must be a td.Domain, not {domain!r}")
        found[column] = domain.checked(column)
    return tuple(found) if any(found) else ()


def infer_schema(summaries: list[Summary], discrete: Discrete, count: float, domains: DomainsArgument = None) -> Schema:
    """The schema of training rows (first, `count` of them by weight) and any further rows."""
    x = summaries[0].x
    if isinstance(discrete, Mapping):
        return Schema.declared(x.shape[1], discrete).with_domains(domains)
    if discrete is not None:
        columns = Schema.declared(x.shape[1], discrete).discrete
    elif not x.is_floating_point():
        columns = np.arange(x.shape[1])
    else:
        columns = _code_columns(summaries[0], count)
    if discrete is None and isinstance(domains, Domain | Mapping):  # a column with a domain holds numbers
        columns = columns[:0] if isinstance(domains, Domain) else np.setdiff1d(columns, list(domains))
    high = np.max([summary.high[columns] for summary in summaries], axis=0)
    levels = np.zeros(x.shape[1])
    levels[columns] = np.maximum(np.floor(np.nan_to_num(high, posinf=0, neginf=0)) + 1, 2)
    numbers: dict[int, Domain] = {}
    if discrete is None and not x.is_floating_point():  # whole numbers that cannot be codes
        is_negative = np.any([summary.low < 0 for summary in summaries], axis=0) if x.is_signed() else levels < 0
        for column in columns[(is_negative | (levels > MAX_LEVELS))[columns]].tolist():
            levels[column], numbers[column] = 0, Domain(None if is_negative[column] else 0, step=1, is_inferred=True)
    return Schema._within_limit(levels).with_domains(domains)._with_added(numbers)


def _code_columns(summary: Summary, count: float) -> np.ndarray:
    """The float columns that hold small whole numbers, some of them repeated."""
    columns = np.flatnonzero((summary.low >= 0) & (summary.high <= LARGEST_FLOAT_CODE))
    columns = columns[Summary(summary.x[:16]).is_whole(columns)]  # rules out most without a full pass
    columns = columns[summary.is_whole(columns)]
    if count <= LARGEST_FLOAT_CODE + 1:  # with more rows than that, some value must repeat
        has_repeat = (summary.x.sort(0).values.diff(dim=0) == 0).any(0).cpu().numpy()
        columns = columns[has_repeat[columns] | (round(count) > len(summary.x))]
    return columns
