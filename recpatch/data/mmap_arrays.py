"""Safetensors files of NumPy arrays, mapped into memory."""

import json
import math
import os
from pathlib import Path

import numpy as np
from safetensors.torch import load_file

_NAMES = {"float64": "F64", "float32": "F32", "int64": "I64", "int8": "I8", "uint8": "U8"}
Layout = dict[str, tuple[tuple[int, ...], np.dtype]]


def map_arrays(path: Path) -> dict[str, np.ndarray]:
    """Through torch, since safetensors' NumPy reader copies. Writes do not reach the file."""
    return {name: tensor.numpy() for name, tensor in load_file(path).items()}


def save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    layout = {name: (array.shape, array.dtype) for name, array in arrays.items()}
    for name, stored in create_arrays(path, layout).items():
        stored[...] = arrays[name]


def create_arrays(path: Path, layout: Layout) -> dict[str, np.ndarray]:
    """To be filled bit by bit, where safetensors' own writer wants every array whole."""
    header, end = {}, 0
    for name, (shape, dtype) in sorted(layout.items(), key=lambda e: (-e[1][1].itemsize, e[0])):
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _NAMES[dtype.name], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        # A full disk then raises here, and does not kill the process at some later write.
        os.posix_fallocate(file.fileno(), 0, 8 + len(text) + end)
    data = np.asarray(np.memmap(path, np.uint8, "r+"))[8 + len(text) :]
    return {
        name: data[slice(*header[name]["data_offsets"])].view(dtype).reshape(shape)
        for name, (shape, dtype) in layout.items()
    }
