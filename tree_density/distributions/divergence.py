"""Cross-entropy and relative entropy: exact where a closed form exists, and otherwise by Monte Carlo."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, register_kl

from ..domain import Domain
from ..evaluation.entropy import exact_entropy
from ..evaluation.gaussian_form import Equations, GaussianForm
from ..evaluation.support import RowSupport
from ..evaluation.table_form import JointTable, TableForm, expected_surprise, holds_only_tables, joint_table, table_form
from ..tensors import as_tensor
from .estimates import Estimate, settle
from .tree import TreeDistribution


def cross_entropy(g: Any, f: Any, *, num_samples: int | None = None, return_error: bool = False) -> Estimate:
    """h(g, f) = -E_g[log f] in nats, differentiable in the parameters of both.

    Args:
        g: A distribution over vectors, a `TreeDensity`, or a tensor of joint probabilities with one
            axis for each variable.
        f: Likewise.
        num_samples: The draws to use where no closed form exists; by default 10,000.
        return_error: Whether to return `(value, standard error)`. An exact value has an error of 0.
    """
    g, f = _matched(g, f)
    exact = _exact_cross_entropy(g, f)
    return settle(_in_dtype(exact, g, f), g, lambda x: -_log_density(f, x), num_samples, return_error)


def relative_entropy(g: Any, f: Any, *, num_samples: int | None = None, return_error: bool = False) -> Estimate:
    """d(g, f) = h(g, f) - h(g), which is infinite where g has mass and f has none. See `cross_entropy`."""
    g, f = _matched(g, f)
    exact = _exact_cross_entropy(g, f)
    if exact is not None:
        entropy = exact_entropy(g.factorisation, g.context) if isinstance(g, TreeDistribution) else g.entropy()
        exact = _in_dtype(exact - entropy, g, f)  # type: ignore[operator]
    return settle(exact, g, lambda x: g.log_prob(x) - _log_density(f, x), num_samples, return_error)


@register_kl(TreeDistribution, TreeDistribution)
@register_kl(TreeDistribution, Distribution)
@register_kl(Distribution, TreeDistribution)
def _kl_divergence(g: Distribution, f: Distribution) -> Estimate:
    return relative_entropy(g, f)


@register_kl(dist.Delta, TreeDistribution)
def _kl_from_point(g: dist.Delta, f: TreeDistribution) -> Tensor:
    return -f.log_prob(g.v)  # Pyro's convention, which would otherwise be ambiguous with ours


def as_distribution(g: Any, name: str) -> Distribution:
    """Read a distribution over vectors, a module that returns one, or a table of joint probabilities."""
    if isinstance(g, nn.Module):
        g = g()
    if not isinstance(g, Distribution):
        return JointTable.checked(as_tensor(g, name), name)
    if len(g.event_shape) != 1:
        raise ValueError(
            f"{name} must be a distribution over vectors, but its event shape is {tuple(g.event_shape)}; "
            "make a batch of scalars one vector with Independent(..., 1) or .to_event(1)"
        )
    return g


def exact_form(g: Distribution) -> GaussianForm | TableForm | None:
    """A form of g from which every marginal on a few variables follows exactly, if it has one."""
    if isinstance(g, JointTable):
        return g
    if isinstance(g, TreeDistribution):
        equations = Equations.of(g.factorisation, g.context)
        return equations.form(g.structure.order) if equations else table_form(g.factorisation)
    return GaussianForm.of(g)


def _matched(g: Any, f: Any) -> tuple[Distribution, Distribution]:
    g, f = as_distribution(g, "g"), as_distribution(f, "f")
    if g.event_shape != f.event_shape:
        raise ValueError(f"g has {g.event_shape[0]} variables, but f has {f.event_shape[0]}")
    try:
        batch_shape = torch.broadcast_shapes(g.batch_shape, f.batch_shape)
    except RuntimeError:
        raise ValueError(
            f"the batch shapes {tuple(g.batch_shape)} of g and {tuple(f.batch_shape)} of f do not match"
        ) from None
    _check_measures(g, f)
    if g.batch_shape != batch_shape and not isinstance(g, JointTable):
        g = g.expand(batch_shape)
    return g, f


def _check_measures(g: Distribution, f: Distribution) -> None:
    """Scores can be compared only if both count the same values, and take densities at the others."""

    def measures(each: Distribution) -> list[tuple[int, Domain]]:
        domains = domains_of(each)
        return [(n, Domain(step=1) if n else domains.get(i, Domain())) for i, n in enumerate(levels_of(each) or ())]

    def describe(levels: int, domain: Domain) -> str:
        if levels:
            return "is discrete" if levels < 0 else f"has {levels} levels"
        return "is continuous" if domain.is_continuous else f"is {domain}"

    for node, ((m, a), (n, b)) in enumerate(zip(measures(g), measures(f), strict=False)):
        if a.step != b.step or (m != n and min(m, n) > 0) or not (a.step or {*a.atoms} <= {*b.atoms}):
            raise ValueError(f"variable {node} {describe(m, a)} in g, but {describe(n, b)} in f")


def domains_of(g: Distribution) -> dict[int, Domain]:
    """Of each variable that has one, if `g` is one of the library's distributions."""
    try:
        domains = g.support.schema.domains if isinstance(g.support, RowSupport) else ()
    except NotImplementedError:
        return {}
    return {node: domain for node, domain in enumerate(domains) if domain}


def levels_of(g: Distribution) -> Any:
    """Each variable's levels: 0 if it is continuous, and -1 if they are unknown. None if even that is."""
    try:
        support = g.support
        if isinstance(support, RowSupport):
            return support.schema.levels
        return None if support is None else [-1 if support.is_discrete else 0] * g.event_shape[0]
    except NotImplementedError:
        return None


def _exact_cross_entropy(g: Distribution, f: Distribution) -> Tensor | None:
    """In float64."""
    if isinstance(f, TreeDistribution):
        equations = Equations.of(f.factorisation, f.context)
        if equations and isinstance(form := exact_form(g), GaussianForm):
            return equations.cross_entropy_from(form)
        if holds_only_tables(f.factorisation) and isinstance(form := exact_form(g), TableForm):
            return form.cross_entropy_to(f.factorisation)
    elif (f_form := GaussianForm.of(f)) and isinstance(form := exact_form(g), GaussianForm):
        return form.cross_entropy(f_form)
    joint = joint_table(g.factorisation) if isinstance(g, TreeDistribution) else g
    return _enumerated(joint, f) if isinstance(joint, JointTable) else None


def _enumerated(g: JointTable, f: Distribution) -> Tensor:
    terms = []
    for rows, probabilities in g.chunks(f.batch_shape.numel()):
        scores = _log_density(f, rows.to(g.dtype).view(len(rows), *(1,) * len(f.batch_shape), -1))
        terms.append(expected_surprise(probabilities, scores.double().movedim(0, -1), dim=-1))
    return torch.stack(terms).sum(0)


def _log_density(f: Distribution, x: Tensor) -> Tensor:
    """log f(x), and -inf outside its support, where torch would raise or give nonsense."""
    try:
        inside = f.support.check(x)  # type: ignore[union-attr]
    except (NotImplementedError, AttributeError, ValueError):  # it does not state its support
        return f.log_prob(x)
    if inside.all():
        return f.log_prob(x)
    return f.log_prob(torch.where(inside[..., None], x, f.sample().to(x))).masked_fill(~inside, -math.inf)


def _in_dtype(value: Tensor | None, g: Distribution, f: Distribution) -> Tensor | None:
    if value is None:
        return None
    shape = torch.broadcast_shapes(g.batch_shape, f.batch_shape)
    return value.to(torch.promote_types(dtype_of(g), dtype_of(f))).expand(shape)


def dtype_of(g: Distribution) -> torch.dtype:
    if isinstance(g, TreeDistribution):
        return g.factorisation.loc.dtype
    if isinstance(g, Independent):
        return dtype_of(g.base_dist)
    return g.dtype if isinstance(g, JointTable) else getattr(g, "loc", torch.empty(0, device="cpu")).dtype
