"""Find and import the user's own code, which a config names as `package.module:name`."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from recpatch.errors import UserError, suggest


def check_importable(reference: str) -> None:
    """Raise UserError unless the module exists. It is not run, since that may load torch."""
    _add_current_folder_to_path()
    module = reference.partition(":")[0]
    if module in sys.modules:
        return
    top_level, *submodules = module.split(".")
    spec = find_spec(top_level)
    for name in submodules:
        if spec is None or not spec.submodule_search_locations:
            break  # A plain module may still make submodules of its own, as `os` does.
        spec = PathFinder.find_spec(name, list(spec.submodule_search_locations))
    if spec is None:
        raise UserError(f"there is no module {module!r} in the current folder or on Python's path")


def import_object(reference: str) -> Any:
    """Import the object that a reference names, or raise UserError."""
    check_importable(reference)
    module, _, attributes = reference.partition(":")
    try:
        value = import_module(module)
    except ImportError as error:
        raise UserError(f"cannot import {module}: {error}") from None
    for name in attributes.split("."):
        if not hasattr(value, name):
            public = [known for known in dir(value) if not known.startswith("_")]
            raise UserError(f"{module} has no {attributes!r}; {suggest(name, public)}")
        value = getattr(value, name)
    return value


def _add_current_folder_to_path() -> None:
    # `python train.py` looks there by itself, and the `recpatch` command should do the same.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
