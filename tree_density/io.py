"""The saved format: safetensors, with a versioned JSON description in its metadata."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from .files import replacing

FORMAT = 2
_KEY = "tree_density"


def write(path: str | os.PathLike[str], description: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    metadata = {_KEY: json.dumps({"format": FORMAT, **description}, separators=(",", ":"))}
    data = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()}, metadata)
    with replacing(path) as partial:
        partial.write_bytes(data)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The description and the tensors of a saved model."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder, not a model file")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            text = (file.metadata() or {}).get(_KEY)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        description = json.loads(text or "null")
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is truncated, damaged or not a model file ({error})") from error
    if not isinstance(description, dict) or not isinstance(description.get("format"), int):
        raise ValueError(f"{path} is a safetensors file, but not a tree_density model")
    if description["format"] > FORMAT:
        raise ValueError(
            f"{path} has format {description['format']}, from a later version of tree-density; "
            f"this one reads formats up to {FORMAT}, so upgrade it"
        )
    if description["format"] == 1:
        description |= {"components": 1, "discrete_factor": "table", "history": []}
    return description, tensors
