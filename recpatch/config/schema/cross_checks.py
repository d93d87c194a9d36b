"""The rules that span a config's sections."""

from typing import TYPE_CHECKING

from recpatch.config.schema.base import ConfigKeyError, KeyPath
from recpatch.config.schema.features import HistoryFeature, IdFeature
from recpatch.config.schema.models import DINConfig, SASRecConfig, TwoTowerConfig
from recpatch.errors import suggest

if TYPE_CHECKING:
    from recpatch.config.schema.root import Config

# A task's metrics sit beside these in a record of metrics.jsonl.
RECORD_KEYS = ("step", "split", "loss", "elapsed_s", "epoch", "rows")
_NEEDS_HISTORY = "needs data.history, which names the user's column and the time's"


def check_rules(config: "Config") -> None:
    if not config.id_features:
        raise ConfigKeyError(("features",), "at least one feature must have type id")
    for name in set(config.tasks) & set(RECORD_KEYS):
        problem = f"the metrics use this name; rename the task, and set column: {name}"
        raise ConfigKeyError(("tasks", name), problem)
    for check in (
        _check_sequences,
        _check_shared_tables,
        _check_sharding,
        _check_retrieval,
        _check_negatives,
        _check_evaluation,
    ):
        check(config)


def _check_id_feature(config: "Config", path: KeyPath, name: str, single: bool = False) -> None:
    if name not in config.id_features:
        raise ConfigKeyError(path, f"not an id feature; {suggest(name, config.id_features)}")
    if single and name not in config.single_id_features:
        raise ConfigKeyError(path, f"{name} must have one id in each row")


def _check_sharding(config: "Config") -> None:
    for name, kind in config.sharding.items():
        _check_id_feature(config, ("sharding", name), name)
        if config.table_of(name) != name:
            raise ConfigKeyError(
                ("sharding", name), f"it reads the table of {config.table_of(name)}; place that"
            )
        if config.id_features[name].zch and kind != "row_wise":
            raise ConfigKeyError(("sharding", name), "a zch table can only be row_wise")
        feature = config.id_features[name]
        if kind == "data_parallel" and (feature.host_cache or feature.dtype == "fp16"):
            raise ConfigKeyError(("sharding", name), "fp16 and host_cache are for sharded tables")
        if kind == "table_row_wise" and name in map(config.table_of, config.sequence_features):
            raise ConfigKeyError(("sharding", name), "TorchRec has no table_row_wise for sequences")


def _check_sequences(config: "Config") -> None:
    for name, feature in config.sequence_features.items():
        _check_id_feature(config, ("features", name, "of"), feature.of, single=True)
        if isinstance(feature, HistoryFeature) and not config.data.history:
            raise ConfigKeyError(("features", name), _NEEDS_HISTORY)
    if config.data.split.by == "last" and not config.data.history:
        raise ConfigKeyError(("data", "split", "by"), _NEEDS_HISTORY)
    if isinstance(config.model, DINConfig) and not config.sequence_features:
        raise ConfigKeyError(("model", "type"), "din needs a feature of type history or sequence")


def _check_retrieval(config: "Config") -> None:
    model, task = config.model, config.retrieval
    if not isinstance(model, SASRecConfig | TwoTowerConfig):
        if task:
            raise ConfigKeyError(("model", "type"), "a retrieval task needs sasrec or two_tower")
        return
    if task is None or len(config.tasks) > 1:
        raise ConfigKeyError(("tasks",), f"{model.type} takes one task, of type retrieval")
    path = "tasks", next(iter(config.tasks))
    _check_id_feature(config, (*path, "item"), task.item, single=True)
    _check_catalogue(config, (*path, "item"), task.item)
    if config.data.sample_weight:
        raise ConfigKeyError(("data", "sample_weight"), "a retrieval task takes no sample weights")
    if task.mask_seen and not config.data.history:
        raise ConfigKeyError((*path, "mask_seen"), _NEEDS_HISTORY)
    if isinstance(model, SASRecConfig):
        _check_sasrec(config, task.item)
        return
    for index, name in enumerate(model.item_features):
        if name not in config.features or name in config.sequence_features:
            choices = [*config.id_features, *config.number_features]
            problem = f"not an id or a number feature; {suggest(name, choices)}"
            raise ConfigKeyError(("model", "item_features", index), problem)
        if getattr(config.features[name], "cross", None):
            raise ConfigKeyError(
                ("features", name, "cross"), "no tower can take a cross with the item"
            )
    if not set(config.features) - {task.item, *model.item_features}:
        raise ConfigKeyError(("features",), "two_tower needs a feature that is not the item's")


def _check_sasrec(config: "Config", item: str) -> None:
    others = [feature for name, feature in config.features.items() if name != item]
    if len(others) != 1 or not isinstance(others[0], HistoryFeature):
        problem = f"sasrec takes two features: {item}, and one {{type: history, of: {item}}}"
        raise ConfigKeyError(("features",), problem)
    if config.data.split.by == "row" and (config.data.split.eval or config.data.split.test):
        problem = "sasrec would train on held-out rows through the histories; use {by: last}"
        raise ConfigKeyError(("data", "split"), problem)
    for key in ("dim", "init", "frozen", "pretrained", "dtype", "host_cache"):
        if getattr(config.features[item], key):
            raise ConfigKeyError(("features", item, key), "sasrec makes its own item table")
    if config.sharding:
        raise ConfigKeyError(("sharding",), "sasrec's item table is always vocabulary-parallel")


def _check_shared_tables(config: "Config") -> None:
    for name, feature in config.id_features.items():
        if not feature.table:
            continue
        path, owner = ("features", name, "table"), config.id_features.get(feature.table)
        if not isinstance(owner, IdFeature) or owner.table:
            owners = [n for n, f in config.id_features.items() if f.type == "id" and not f.table]
            raise ConfigKeyError(
                path, f"not an id feature with a table of its own; {suggest(feature.table, owners)}"
            )
        if feature.has_bags and feature.pooling != owner.pooling:
            raise ConfigKeyError(
                path, f"a table pools in one way; give {feature.table} pooling: {feature.pooling}"
            )
        if feature.has_bags and feature.table in map(config.table_of, config.sequence_features):
            raise ConfigKeyError(path, "a table with sequences is shared by single ids alone")


def _check_catalogue(config: "Config", path: KeyPath, item: str) -> None:
    owner = config.id_features[config.table_of(item)]
    if not (owner.has_vocabulary or getattr(owner, "size", None)):
        raise ConfigKeyError(path, "needs a vocabulary or a size, which is the catalogue")


def _check_negatives(config: "Config") -> None:
    if not (negatives := config.data.negatives):
        return
    path = "data", "negatives"
    _check_id_feature(config, (*path, "item"), negatives.item, single=True)
    _check_catalogue(config, (*path, "item"), negatives.item)
    if [task.type for task in config.tasks.values()] != ["binary"]:
        raise ConfigKeyError(path, "negatives go with one task, of type binary")
    for name in set(negatives.features) - set(config.features):
        raise ConfigKeyError(
            (*path, "features"), f"no feature {name!r}; {suggest(name, config.features)}"
        )
    for name in negatives.features:
        if getattr(config.features[name], "cross", None):
            raise ConfigKeyError(("features", name, "cross"), "a negative's item cannot be crossed")


def _check_evaluation(config: "Config") -> None:
    for key in ("eval_every", "early_stopping"):
        if getattr(config.train, key) and not (config.data.eval or config.data.split.makes("eval")):
            raise ConfigKeyError(("train", key), "needs an eval set, from data.eval or data.split")
    stopping = config.train.early_stopping
    if stopping and stopping.metric not in config.stopping_metrics():
        problem = f"unknown metric; {suggest(stopping.metric, config.stopping_metrics())}"
        raise ConfigKeyError(("train", "early_stopping", "metric"), problem)
