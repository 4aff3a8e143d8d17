"""The exact best approximation f* of a g whose marginals are known, and its exact best structure."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ..distributions.divergence import dtype_of
from ..evaluation.factorisation import Factorisation
from ..evaluation.gaussian_form import GaussianForm
from ..evaluation.table_form import TableForm, holds_only_tables
from ..factors.gaussian import LinearGaussian
from ..information.families import Scorer
from ..information.gaussian import gaussian_information
from ..information.regression_families import GaussianScorer
from ..information.table_families import TableScorer
from ..randomness import seeded
from ..schema import MAX_CELLS, Schema
from ..search.constraints import Constraints
from ..search.networks import Problem
from ..structure import Structure
from .density import TreeDensity


def project_form(
    g: Distribution, form: GaussianForm | TableForm, structure: Structure
) -> tuple[TreeDensity, dict[str, Tensor]]:
    """A model on `structure`, and the tensors that make it f*, which are differentiable in `form`."""
    device = form.mean.device if isinstance(form, GaussianForm) else form.device
    with seeded(0), torch.device("cpu"):
        model = TreeDensity(structure, factor="gaussian", discrete=form.schema if isinstance(form, TableForm) else None)
    view = model.to(device, dtype_of(g)).factorisation()
    tensors = _gaussian_tensors(form, view) if isinstance(form, GaussianForm) else _table_tensors(form, view)
    return model, {name: tensor.to(view.loc.dtype) for name, tensor in tensors.items()}


def _gaussian_tensors(form: GaussianForm, view: Factorisation) -> dict[str, Tensor]:
    # The units are constants, rounded as the model will hold them, so that the factors carry every gradient.
    loc, scale = (part.detach().to(view.loc.dtype).double() for part in (form.mean, form.variance.sqrt()))
    standard = GaussianForm((form.mean - loc) / scale, form.factor / scale[:, None], form.diagonal / scale.square())
    mean = torch.nn.functional.pad(standard.mean, (0, 1))
    tensors = {"loc": loc, "scale": scale}
    for number, term in enumerate(view.terms):
        assert isinstance(term.factor, LinearGaussian)
        root, failed = torch.linalg.cholesky_ex(standard.blocks(torch.cat([term.parents, term.nodes[:, None]], 1)))
        if failed.any():
            raise ValueError(f"g is singular: variable {int(term.nodes[failed > 0][0])} and its parents are collinear")
        slopes = torch.linalg.solve_triangular(root[:, :-1, :-1], root[:, -1:, :-1], upper=False, left=False)
        prefix = f"groups.{number}.factor."
        tensors[prefix + "loc.bias"] = mean[term.nodes, None, None] - slopes @ mean[term.parents, None]
        tensors[prefix + "log_scale.bias"] = root[:, -1:, -1:].log()
        if term.slots:
            tensors[prefix + "loc.weight"] = slopes
    return tensors


def _table_tensors(form: TableForm, view: Factorisation) -> dict[str, Tensor]:
    if not holds_only_tables(view):
        raise ValueError(f"the structure needs a table of more than {MAX_CELLS:,} cells; give each node fewer parents")
    tensors = {}
    for number, (factor, joint) in enumerate(form.family_tables(view)):
        totals = joint.sum(2, keepdim=True)
        logits = joint.where(joint > 0, 1).log() - totals.where(totals > 0, 1).log()  # an impossible row is uniform
        tensors[f"groups.{number}.factor.logits"] = logits.masked_fill(
            (joint == 0) & (totals > 0) & ~factor.padding, -math.inf
        )
    return tensors


class _FormScorer(TableScorer):
    count, breadth = math.inf, 64

    def __init__(self, form: TableForm) -> None:
        levels = np.append(form.schema.array, [1, 1])
        super().__init__(levels, levels, 0.0, form.device)
        self.form = form

    def tables(self, members: np.ndarray, candidates: np.ndarray, shape: tuple[int, int, int]) -> Tensor:
        (batch, slots), strides = candidates.shape, self.strides(members, shape[2])
        families = np.column_stack([members.repeat(slots, 0), candidates.ravel()])
        strides = np.column_stack([strides.repeat(slots, 0), np.full(batch * slots, shape[1] * shape[2])])
        return self.form.marginals(families, strides, math.prod(shape)).view(batch, slots, *shape)


def exact_scorer(form: GaussianForm | TableForm) -> Scorer:
    return GaussianScorer(_correlation(form)) if isinstance(form, GaussianForm) else _FormScorer(form)


def exact_problem(form: GaussianForm | TableForm, constraints: Constraints | None) -> Problem:
    """The search for the heaviest structure, on g's own mutual information."""
    if isinstance(form, GaussianForm):
        schema, gains = (Schema((0,) * len(form.mean)), gaussian_information(_correlation(form)).fill_diagonal_(0))
    else:
        schema, size = form.schema, len(form.schema)
        earlier = np.where(np.tri(size, k=-1, dtype=bool), np.arange(size), size)
        gains = torch.from_numpy(_FormScorer(form)([(node, ()) for node in range(size)], earlier)[0]).to(form.device)
        gains = gains + gains.T
    return Problem(schema, gains, lambda: exact_scorer(form), 0.0, constraints)


def _correlation(form: GaussianForm) -> Tensor:
    inverse = form.variance.rsqrt()
    return form.covariance * inverse.outer(inverse)
