"""The user's own code, named as `package.module:name`."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from recpatch.config.schema.base import KeyPath
from recpatch.config.schema.root import Config
from recpatch.errors import UserError, suggest


def check_importable(reference: str) -> None:
    """Finds the module without running it, which would load torch."""
    _search_current_folder()
    module = reference.partition(":")[0]
    if module in sys.modules:
        return
    top, *below = module.split(".")
    spec = find_spec(top)
    for name in below:
        if spec is None or not spec.submodule_search_locations:
            break  # A plain module may still make submodules of its own, as `os` does.
        spec = PathFinder.find_spec(name, list(spec.submodule_search_locations))
    if spec is None:
        raise UserError(f"there is no module {module!r} in the current folder or on Python's path")


def import_object(config: Config, key: KeyPath, reference: str) -> Any:
    """`key` is where the config gives the reference."""
    _search_current_folder()
    module, _, path = reference.partition(":")
    try:
        found = import_module(module)
    except ImportError as error:
        raise config.error(key, f"cannot import {module}: {error}") from None
    for name in path.split("."):
        if not hasattr(found, name):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise config.error(key, f"{module} has no {path!r}; {suggest(name, public)}")
        found = getattr(found, name)
    return found


def _search_current_folder() -> None:
    # `python train.py` looks there by itself, and the `recpatch` command should do the same.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
