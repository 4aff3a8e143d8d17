"""Opening a saved model of either kind."""

import os
from typing import Any

import torch

from . import io
from .factors.base import Factor
from .models.density import rebuild


def load(
    path: str | os.PathLike[str], *, factor: type[Factor] | None = None, device: torch.device | str = "cpu"
) -> Any:
    """Open a saved `TreeDensity` or `TableModel`. Loading never runs code from the file.

    Args:
        factor: The class of the model's factors, if it is not one of the library's own.
    """
    description, tensors = io.read(path)
    name = str(description.get("factor"))
    if name.startswith("custom:") and factor is None:
        raise ValueError(f"{path} uses the factor {name.removeprefix('custom:')}; pass that class as factor=")
    try:
        information = tensors.pop("table.information").clone() if "table" in description else None
        build = rebuild
        if "scales" in description or (information is not None and description["format"] == 2):
            from .table.migration import migrated as build
        density = build(description, tensors, factor if name.startswith("custom:") else None)
        model: Any = density
        if information is not None:
            from .table.model import TableModel

            model = TableModel.rebuild(density, description["table"], information)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: its tensors and description do not make a model ({error})") from error
    density.to(device)
    return model
