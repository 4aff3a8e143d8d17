"""Linear rules between variables, and how they become bounds on each node given its parents."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .domain import Domain
from .structure import Edge, Structure

MAX_RULES = 1000
"""With all their consequences."""
_ZERO = 1e-9


@dataclass(frozen=True)
class Rule:
    """The sum of `constant` and of each coefficient times its variable is at least 0, or for an identity exactly 0."""

    terms: tuple[tuple[int, float], ...]
    """(variable, coefficient) pairs. The last is the variable that the rule bounds or determines."""
    constant: float = 0.0
    is_identity: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "terms", tuple((int(node), float(weight)) for node, weight in self.terms))

    @property
    def coefficients(self) -> dict[int, float]:
        return dict(self.terms)

    @property
    def node(self) -> int:
        return self.terms[-1][0]

    @property
    def arrows(self) -> list[Edge]:
        return [(parent, self.node) for parent, _ in self.terms[:-1]]

    def about(self, node: int) -> "Rule":
        """The same rule, with `node` last and its coefficient 1 or -1."""
        size = abs(self.coefficients[node])
        terms = sorted(self.terms, key=lambda term: (term[0] == node, term[0]))
        return Rule(tuple((each, weight / size) for each, weight in terms), self.constant / size, self.is_identity)

    def without(self, node: int, other: "Rule") -> "Rule":
        """This rule, plus the multiple of `other` that cancels `node`."""
        times, sums = -self.coefficients[node] / other.coefficients[node], self.coefficients
        for each, weight in other.terms:
            total = sums.get(each, 0) + times * weight
            sums[each] = total * (abs(total) > _ZERO * abs(times * weight))
        terms = tuple(term for term in sums.items() if term[1])
        return Rule(terms, self.constant + times * other.constant, self.is_identity and other.is_identity)

    def fits(self, node: int, domains: Mapping[int, Domain]) -> bool:
        """Whether every value that the other variables can add up to is a step of `node`'s grid."""
        if not (step := domains[node].step):
            return True
        ratios = (weight * (domains[each].step or math.nan) / step for each, weight in self.about(node).terms)
        return all(abs(math.remainder(ratio, 1)) < _ZERO * abs(ratio) for ratio in ratios)


def as_bounds(
    rules: Iterable[Rule], domains: Mapping[int, Domain], earlier: Iterable[Edge] = (), missing: Sequence[float] = ()
) -> tuple[tuple[Rule, ...], tuple[Edge, ...]]:
    """Rules that each bound one node by its parents, and the arrows that they need. `earlier` limits the directions.

    This is Fourier-Motzkin elimination. The last node takes every rule that names it, and leaves to the others
    the condition that it has room. So an ancestral draw never reaches a node that has no value left.

    An order goes to the node with the larger share of `missing` cells, or the other would learn only from their rows.
    """
    pending, bounds, order = _reduced(rules, domains), [], []
    later = _descendants(earlier)
    left = {node for rule in pending for node in rule.coefficients}
    while left:
        named: dict[int, list[Rule]] = {node: [] for node in left}
        for rule in pending:
            for node in rule.coefficients:
                named[node].append(rule)
        free = (node for node in sorted(left) if not later.get(node, set()) & left)
        node = min(free, key=lambda node: _reluctance(node, named[node], domains, missing[node] if missing else 0))
        own, ends = [rule.about(node) for rule in named[node]], _ends(node, domains[node])
        if identities := [rule for rule in own if rule.is_identity]:
            pivot = max(identities, key=lambda rule: rule.fits(node, domains))
            if not pivot.fits(node, domains):
                raise ValueError(
                    "an identity needs a column that can take every value that the others add up to, and that no "
                    "arrow puts before them; give one a finer step in domains"
                )
            implied, own = [rule.without(node, pivot) for rule in own + ends if rule is not pivot], [pivot]
        else:
            pairs = itertools.combinations(own + ends, 2)
            implied = [a.without(node, b) for a, b in pairs if a.terms[-1][1] * b.terms[-1][1] < 0]
        pending = _reduced([*(rule for rule in pending if node not in rule.coefficients), *implied], domains)
        bounds += own
        order.append(node)
        left.remove(node)
        if len(bounds) + len(pending) > MAX_RULES:
            raise ValueError(f"the rules and their consequences pass the limit of {MAX_RULES:,}; leave some out")
    arrows = [arrow for rule in bounds for arrow in rule.arrows]
    return tuple(bounds), tuple(dict.fromkeys([*arrows, *_chains(bounds, order[::-1])]))


def _reluctance(node: int, rules: Sequence[Rule], domains: Mapping[int, Domain], missing: float) -> tuple[float, ...]:
    """Low for the node that should come last."""
    is_coarse = not all(rule.fits(node, domains) for rule in rules)
    is_object = not any(rule.node == node for rule in rules)
    if identities := [rule for rule in rules if rule.is_identity]:  # a determined node loses its own atoms and cycle
        domain, is_coarse = domains[node], not any(rule.fits(node, domains) for rule in identities)
        return 2 * is_coarse, 0, domain.has_gaps, bool(domain.atoms), is_object, len(identities)
    above = sum(rule.coefficients[node] > 0 for rule in rules)
    return is_coarse, 1, -round(missing, 1), above * (len(rules) - above), is_object


def _ends(node: int, domain: Domain) -> list[Rule]:
    pairs = zip((1, -1), domain.ends, strict=True)
    return [Rule(((node, sign),), -sign * end) for sign, end in pairs if math.isfinite(end)]


def _reduced(rules: Iterable[Rule], domains: Mapping[int, Domain]) -> list[Rule]:
    """Of parallel rules only the tightest, and none that the domains already ensure."""
    tightest: dict[object, tuple[float, Rule]] = {}
    for rule in rules:
        least = sum(weight * domains[node].ends[weight < 0] for node, weight in rule.terms) + rule.constant
        if rule.terms and (rule.is_identity or least < -_ZERO * abs(rule.constant)):
            scaled = rule.about(max(rule.coefficients))
            key = rule.is_identity, *((node, f"{weight:.9g}") for node, weight in scaled.terms)
            if key not in tightest or scaled.constant < tightest[key][0]:
                tightest[key] = scaled.constant, rule
    return [rule for _, rule in tightest.values()]


def _descendants(arrows: Iterable[Edge]) -> dict[int, set[int]]:
    if not (arrows := list(arrows)):
        return {}
    graph = Structure.from_edges(arrows)
    below: dict[int, set[int]] = {node: set() for node in graph.order}
    for node in reversed(graph.order):
        for parent in graph.parents[node]:
            below[parent] |= below[node] | {node}
    return below


def _chains(bounds: Sequence[Rule], order: Sequence[int]) -> list[Edge]:
    """Arrows that put the free variables of linked identities in a row, so that a query can solve for the last."""
    identities = [rule for rule in bounds if rule.is_identity]
    groups: list[set[int]] = []
    for rule in identities:
        linked = [group for group in groups if group & set(rule.coefficients)]
        groups = [*(group for group in groups if group not in linked), set(rule.coefficients).union(*linked)]
    determined = {rule.node for rule in identities}
    rows = ([node for node in order if node in group - determined] for group in groups)
    return [arrow for row in rows for arrow in itertools.pairwise(row)]
