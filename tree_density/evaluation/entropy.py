"""A model's own entropy, where it has a closed form."""

from torch import Tensor

from .factorisation import Factorisation
from .gaussian_form import Equations
from .table_form import JointTable, table_form


def exact_entropy(model: Factorisation, context: Tensor | None) -> Tensor | None:
    """In float64."""
    if equations := Equations.of(model, context):
        return equations.entropy()
    form = table_form(model)
    if isinstance(form, JointTable):
        return form.entropy()
    return None if form is None else form.cross_entropy_to(model)
