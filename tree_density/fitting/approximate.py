"""The best model for a given distribution g."""

from dataclasses import replace
from typing import Any, Literal

import torch
from torch.distributions import Distribution

from ..data.reading import read_rows
from ..data.rows import Rows
from ..distributions.divergence import as_distribution, domains_of, exact_form, levels_of
from ..distributions.tree import TreeDistribution
from ..domain import Domain
from ..evaluation.gaussian_form import GaussianForm
from ..evaluation.support import RowSupport
from ..evaluation.table_form import TableForm
from ..factors.base import Factor
from ..information.penalties import Penalty
from ..models.density import TreeDensity
from ..models.projection import exact_problem, project_form
from ..randomness import foreign_draws, seeded
from ..schema import Discrete, DomainsArgument
from ..search.constraints import Constraints
from ..structure import Structure, as_structure
from ..tensors import whole_number
from .fit import fit_rows
from .select import PARENTS
from .spec import Spec, Training


def approximate(
    g: Any,
    structure: Any = None,
    *,
    max_parents: int | Literal["auto"] = 1,
    constraints: Constraints | None = None,
    factor: str | type[Factor] | None = None,
    discrete: Discrete = None,
    domains: DomainsArgument = None,
    penalty: Penalty = "auto",
    smoothing: float | None = None,
    num_samples: int | None = None,
    training: Training | None = None,
    seed: int = 0,
) -> TreeDensity:
    """The model f* = prod g(x_i | parents) that is nearest to `g`, and with no `structure` the best one too.

    It is exact for a table of joint probabilities, for Gaussians, and for models of tables or of linear
    Gaussians; these use no penalty or smoothing. Any other `g` is sampled: the structure and the
    closed-form factors come from `num_samples` draws, and every training step gets fresh ones.

    Args:
        g: A distribution over vectors, a `TreeDensity`, or a tensor of joint probabilities with one
            axis for each variable.
        factor: By default `"gaussian"` for a Gaussian `g`, and otherwise `"flow"`.
        discrete: By default, read from the support of `g`.
        domains: By default those of `g`, if it is a model.
        num_samples: By default 100,000, or fewer for more than 200 variables.

    The other options are those of `fit`.

    Example:
        >>> g = torch.tensor([[0.4, 0.1], [0.1, 0.4]])
        >>> round(approximate(g)().log_prob(torch.tensor([0, 1])).exp().item(), 6)
        0.1
    """
    options = {"structure": structure, "constraints": constraints, "penalty": penalty, "smoothing": smoothing}
    spec = Spec.checked(factor or "flow", training, seed, max_parents=max_parents, **options)
    with torch.inference_mode(False), torch.no_grad():
        g = _single(g)
        size, form = g.event_shape[0], exact_form(g)
        if isinstance(form, TableForm) or (form is not None and factor in (None, "gaussian") and not domains):
            structure = (
                _best(g, form, max_parents, constraints, seed) if structure is None else as_structure(structure, size)
            )
            model, tensors = project_form(g, form, structure)
            model.load_state_dict(tensors, strict=False)
            return model

        count = max(5000, min(100_000, 20_000_000 // size)) if num_samples is None else num_samples
        domains = domains_of(g) if domains is None else domains
        if discrete is None and (levels := levels_of(g)) is not None:
            has_domain = range(size) if isinstance(domains, Domain) else domains
            known = {node: n for node, n in enumerate(levels) if n > 0 or (n and node not in has_domain)}
            discrete = list(known) if -1 in levels else known
        with seeded(seed + 1), foreign_draws():
            x, held_out = (g.sample(torch.Size([rows])) for rows in (whole_number(count, "num_samples", 1), 4096))
        rows, validation = read_rows(x, discrete, validation=held_out, domains=domains)

        def draw(rows_wanted: int) -> Rows:
            with foreign_draws():
                values = g.sample(torch.Size([rows_wanted]))
            (valid,) = RowSupport(rows.schema).check(values).nonzero(as_tuple=True)  # a level may be new
            return replace(rows, values=values[valid[torch.arange(rows_wanted, device=rows.device) % len(valid)]])

        return fit_rows(replace(spec, source=draw), rows, validation)


def project(g: Any, structure: Any) -> TreeDistribution:
    """`approximate(g, structure)()` for the exact cases, differentiable in g's parameters."""
    g = _single(g)
    form = exact_form(g)
    if form is None:
        raise TypeError(
            f"{type(g).__name__} has no exact projection: only tables, Gaussians and models of either do. "
            "Use td.approximate, which can train on its draws"
        )
    return torch.func.functional_call(*project_form(g, form, as_structure(structure, g.event_shape[0])), ())


def _single(g: Any) -> Distribution:
    distribution = as_distribution(g, "g")
    if distribution.batch_shape:
        raise ValueError(f"g must be one distribution, but has the batch shape {tuple(distribution.batch_shape)}")
    return distribution


def _best(
    g: Distribution,
    form: GaussianForm | TableForm,
    max_parents: int | Literal["auto"],
    constraints: Constraints | None,
    seed: int,
) -> Structure:
    limit = PARENTS[-1] if max_parents == "auto" else max_parents  # with no rows to overfit, more is never worse
    if isinstance(g, TreeDistribution) and constraints is None and g.structure.max_parents <= limit:
        return g.structure
    return exact_problem(form, constraints).solve(limit, seed)
