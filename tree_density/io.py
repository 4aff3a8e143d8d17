"""The saved format: safetensors, with a versioned JSON description in its metadata."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .devices import on_host
from .files import replacing

FORMAT = 3
_KEY = "tree_density"


def write(path: str | os.PathLike[str], description: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    description = {"format": FORMAT, **description}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {_KEY: _text(description | {"checksum": _checksum(description, tensors)})}
    data = safetensors.torch.save(tensors, metadata)
    with replacing(path) as partial:
        partial.write_bytes(data)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The description and the tensors of a saved model."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder, not a model file")
    try:
        with safetensors.safe_open(path, framework="pt") as file, on_host():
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
    if "checksum" in description and description.pop("checksum") != _checksum(description, tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    if description["format"] == 1:
        description |= {"components": 1, "discrete_factor": "table", "history": []}
    if description["format"] < 3:
        description |= {"domains": [], "width": 32}
    return description, tensors


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _checksum(description: dict[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """CRC-32, which finds accidental damage at the speed of a copy."""
    crc = zlib.crc32(_text(description).encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(_text([name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]).encode(), crc)
        if tensor.numel():
            # A dimension of size 1 may have any stride, and a view as bytes needs 1.
            crc = zlib.crc32(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
