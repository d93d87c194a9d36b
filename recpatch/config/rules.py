"""The rules that span a config's sections."""

from typing import TYPE_CHECKING

from recpatch.config.features import HistoryFeature
from recpatch.config.models import DINConfig, SASRecConfig, TwoTowerConfig
from recpatch.config.section import ConfigMistake, KeyPath
from recpatch.errors import suggest

if TYPE_CHECKING:
    from recpatch.config.schema import Config

# A task's metrics sit beside these in a record of metrics.jsonl.
_RECORD_KEYS = ("step", "split", "loss", "elapsed_s", "epoch", "rows")
_NEEDS_HISTORY = "needs data.history, which names the user's column and the time's"


def check_rules(config: "Config") -> None:
    if not config.id_features:
        raise ConfigMistake(("features",), "at least one feature must have type id")
    for name in set(config.tasks) & set(_RECORD_KEYS):
        problem = f"the metrics use this name; rename the task, and set column: {name}"
        raise ConfigMistake(("tasks", name), problem)
    for check in (_check_sharding, _check_sequences, _check_retrieval, _check_evaluation):
        check(config)


def _check_id_feature(config: "Config", path: KeyPath, name: str, single: bool = False) -> None:
    if name not in config.id_features:
        raise ConfigMistake(path, f"not an id feature; {suggest(name, config.id_features)}")
    if single and name not in config.single_id_features:
        raise ConfigMistake(path, f"{name} must have one id in each row")


def _check_sharding(config: "Config") -> None:
    for name, kind in config.sharding.items():
        _check_id_feature(config, ("sharding", name), name)
        if config.id_features[name].zch and kind != "row_wise":
            raise ConfigMistake(("sharding", name), "a zch table can only be row_wise")


def _check_sequences(config: "Config") -> None:
    for name, feature in config.sequence_features.items():
        _check_id_feature(config, ("features", name, "of"), feature.of, single=True)
        if isinstance(feature, HistoryFeature) and not config.data.history:
            raise ConfigMistake(("features", name), _NEEDS_HISTORY)
    if config.data.split.by == "last" and not config.data.history:
        raise ConfigMistake(("data", "split", "by"), _NEEDS_HISTORY)
    if isinstance(config.model, DINConfig) and not config.sequence_features:
        raise ConfigMistake(("model", "type"), "din needs a feature of type history or sequence")


def _check_retrieval(config: "Config") -> None:
    model, task = config.model, config.retrieval
    if not isinstance(model, SASRecConfig | TwoTowerConfig):
        if task:
            raise ConfigMistake(("model", "type"), "a retrieval task needs sasrec or two_tower")
        return
    if task is None or len(config.tasks) > 1:
        raise ConfigMistake(("tasks",), f"{model.type} takes one task, of type retrieval")
    path = "tasks", next(iter(config.tasks))
    _check_id_feature(config, (*path, "item"), task.item, single=True)
    if not config.id_features[task.item].has_vocabulary:
        raise ConfigMistake((*path, "item"), "needs a vocabulary, which is the catalogue")
    if task.mask_seen and not config.data.history:
        raise ConfigMistake((*path, "mask_seen"), _NEEDS_HISTORY)
    if isinstance(model, SASRecConfig):
        _check_sasrec(config, task.item)
        return
    for index, name in enumerate(model.item_features):
        if name not in config.features or name in config.sequence_features:
            choices = [*config.id_features, *config.number_features]
            problem = f"not an id or a number feature; {suggest(name, choices)}"
            raise ConfigMistake(("model", "item_features", index), problem)
    if not set(config.features) - {task.item, *model.item_features}:
        raise ConfigMistake(("features",), "two_tower needs a feature that is not the item's")


def _check_sasrec(config: "Config", item: str) -> None:
    others = [feature for name, feature in config.features.items() if name != item]
    if len(others) != 1 or not isinstance(others[0], HistoryFeature):
        problem = f"sasrec takes two features: {item}, and one {{type: history, of: {item}}}"
        raise ConfigMistake(("features",), problem)
    if config.data.split.by == "row" and (config.data.split.eval or config.data.split.test):
        problem = "sasrec would train on held-out rows through the histories; use {by: last}"
        raise ConfigMistake(("data", "split"), problem)
    if config.sharding:
        raise ConfigMistake(("sharding",), "sasrec's item table is always vocabulary-parallel")


def _check_evaluation(config: "Config") -> None:
    for key in ("eval_every", "early_stopping"):
        if getattr(config.train, key) and not (config.data.eval or config.data.split.makes("eval")):
            raise ConfigMistake(("train", key), "needs an eval set, from data.eval or data.split")
    stopping = config.train.early_stopping
    if stopping and stopping.metric not in config.stopping_metrics():
        problem = f"unknown metric; {suggest(stopping.metric, config.stopping_metrics())}"
        raise ConfigMistake(("train", "early_stopping", "metric"), problem)
