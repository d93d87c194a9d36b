"""Compare two configs, to tell whether a run may resume under the new one."""

from collections.abc import Iterator
from typing import Any

from recpatch.config.root import Config

# These only say where and how the work is done. Moved data is checked by its fingerprint.
_KEYS_WITHOUT_EFFECT = (
    "output_dir",
    "data.root",
    "data.cache",
    "sharding",
    "train.log_every",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.compile",
    "train.profile",
    "train.threads",
    "train.timeout_s",
)
# These may change on resuming, and take effect from the next step.
_ADJUSTABLE_KEYS = (
    "train.epochs",
    "train.max_steps",
    "train.schedule",
    "train.micro_batch_size",
    "train.clip_grad_norm",
    "train.precision",
    "train.all_to_all",
    "train.deterministic",
    "train.eval_every",
    "train.early_stopping.patience",
    *(
        f"train.{optimizer}.{option}"
        for optimizer in ("dense_optimizer", "sparse_optimizer")
        for option in ("lr", "eps", "betas", "momentum", "weight_decay")
    ),
)
_MAX_LISTED = 10


def effective_changes(old: Config, new: Config) -> dict[str, str]:
    """Return each changed key that affects the result, and how it differs."""
    changes = dict(_differences(old.model_dump(), new.model_dump(), ""))
    host_caches = (f"features.{name}.host_cache" for name in new.sparse_features)
    placement = (f"model.{option}" for option in new.model.placement_options)
    return _without(changes, (*_KEYS_WITHOUT_EFFECT, *host_caches, *placement))


def forbidden_changes(old: Config, new: Config) -> dict[str, str]:
    """Return the changes with which a run cannot resume."""
    return _without(effective_changes(old, new), _ADJUSTABLE_KEYS)


def describe_changes(changes: dict[str, str]) -> str:
    parts = [f"{key} {difference}" for key, difference in changes.items()]
    if len(parts) > _MAX_LISTED:
        parts[_MAX_LISTED:] = [f"and {len(parts) - _MAX_LISTED} more"]
    return "; ".join(parts)


def _without(changes: dict[str, str], keys: tuple[str, ...]) -> dict[str, str]:
    """Drop the changes at or below any of `keys`."""
    prefixes = tuple(f"{key}." for key in keys)
    return {key: change for key, change in changes.items() if not f"{key}.".startswith(prefixes)}


def _differences(old: Any, new: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(old, dict) and isinstance(new, dict):
        yield from _differences_of_sections(old, new, path)
    elif old == new:
        return
    elif old is None:
        yield path, "is new"
    elif new is None:
        yield path, "is gone"
    else:
        yield path, f"was {old!r:.60}, is {new!r:.60}"


def _differences_of_sections(
    old: dict[str, Any], new: dict[str, Any], path: str
) -> Iterator[tuple[str, str]]:
    keys = list({**old, **new})
    if path in ("features", "tasks", "sharding"):
        if set(old) == set(new) and list(old) != list(new):
            yield path, "are in another order"
    elif old.get("type") != new.get("type"):
        keys = ["type"]  # Under another type, the other keys are bound to differ.
    for key in keys:
        yield from _differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
