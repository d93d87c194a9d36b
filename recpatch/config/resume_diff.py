"""What may differ between a run and its continuation."""

from collections.abc import Iterator
from typing import Any

from recpatch.config.schema.root import Config

# They say where and how the work is done. Moved data is held against its fingerprint.
_WITHOUT_EFFECT = (
    "output_dir",
    "data.root",
    "data.cache",
    "sharding",
    "model.tensor_parallel",
    "model.expert_parallel",
    "train.log_every",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.profile",
    "train.threads",
    "train.timeout_s",
)
_OPTIONS = ("lr", "eps", "betas", "momentum", "weight_decay")
_FROM_NOW_ON = (
    "train.epochs",
    "train.max_steps",
    "train.schedule",
    "train.clip_grad_norm",
    "train.precision",
    "train.all_to_all",
    "train.eval_every",
    "train.early_stopping.patience",
    *(f"train.{part}_optimizer.{option}" for part in ("dense", "sparse") for option in _OPTIONS),
)


def effective_changes(old: Config, new: Config) -> dict[str, str]:
    """Each key that would change the result, and how it differs."""
    placing: Any = {"features": {"__all__": {"host_cache"}}}
    before, now = (config.model_dump(exclude=placing) for config in (old, new))
    changes = dict(_differences(before, now, ""))
    return _without(changes, _WITHOUT_EFFECT)


def forbidden_changes(old: Config, new: Config) -> dict[str, str]:
    return _without(effective_changes(old, new), _FROM_NOW_ON)


def describe_changes(changes: dict[str, str]) -> str:
    more = f"; and {len(changes) - 10} more" if len(changes) > 10 else ""
    return "; ".join(f"{key} {how}" for key, how in list(changes.items())[:10]) + more


def _without(changes: dict[str, str], keys: tuple[str, ...]) -> dict[str, str]:
    below = tuple(f"{key}." for key in keys)
    return {key: how for key, how in changes.items() if not f"{key}.".startswith(below)}


def _differences(old: Any, new: Any, path: str) -> Iterator[tuple[str, str]]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old is None or new is None:
            yield from [(path, "is new" if old is None else "is gone")] if old != new else ()
        elif old != new:
            yield path, f"was {old!r:.60}, is {new!r:.60}"
        return
    holds_names = path in ("features", "tasks", "sharding")
    if holds_names and list(old) != list(new) and set(old) == set(new):
        yield path, "are in another order"
    # Under another type, the other keys differ as a matter of course.
    has_other_type = not holds_names and old.get("type") != new.get("type")
    for key in ["type"] if has_other_type else {**old, **new}:
        yield from _differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
