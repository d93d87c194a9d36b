"""A table as a memory-mapped file."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from recpatch.data.mmap_arrays import create_arrays, map_arrays

ROWS_AT_A_TIME = 2**16


class StoredTable(nn.Module):
    """`weight`, for int8 each row's `scale`, and for ZCH sorted `ids` and a last row of zeros."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        tensors = load_file(path)
        self.weight = nn.Buffer(tensors["weight"])
        self.scale = nn.Buffer(tensors["scale"]) if "scale" in tensors else None
        self.ids = tensors.get("ids")
        self._arrays = [tensors[name].numpy() for name in ("weight", "scale") if name in tensors]

    def rows_of(self, ids: torch.Tensor) -> torch.Tensor:
        if self.ids is None:
            return ids
        if not len(self.ids):
            return torch.zeros_like(ids)
        rows = torch.searchsorted(self.ids, ids).clamp(max=len(self.ids) - 1)
        return rows.masked_fill(self.ids[rows] != ids, len(self.ids))

    def look_up(self, ids: np.ndarray) -> np.ndarray:
        """Through NumPy, whose calls are several times quicker for a few ids."""
        rows = ids if self.ids is None else self.rows_of(torch.from_numpy(ids)).numpy()
        weight, *scale = self._arrays
        vectors = weight.take(rows, axis=0)
        return vectors * scale[0].take(rows, axis=0) if scale else vectors

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        vectors = nn.functional.embedding(rows, self.weight)
        return (
            vectors if self.scale is None else vectors * nn.functional.embedding(rows, self.scale)
        )


def quantize(path: Path) -> None:
    """Each row becomes whole numbers from -127 to 127 and one factor."""
    exact, smaller = map_arrays(path), path.with_suffix(".int8")
    shape = exact["weight"].shape
    layout = {name: (array.shape, array.dtype) for name, array in exact.items()}
    layout |= {"weight": (shape, np.dtype(np.int8)), "scale": ((shape[0], 1), np.dtype(np.float32))}
    stored = create_arrays(smaller, layout)
    if "ids" in exact:
        stored["ids"][:] = exact["ids"]
    for rows in (slice(n, n + ROWS_AT_A_TIME) for n in range(0, shape[0], ROWS_AT_A_TIME)):
        stored["scale"][rows] = scale = (
            np.abs(exact["weight"][rows]).max(axis=1, keepdims=True) / 127
        )
        stored["weight"][rows] = np.rint(exact["weight"][rows] / np.where(scale, scale, 1))
    smaller.replace(path)
