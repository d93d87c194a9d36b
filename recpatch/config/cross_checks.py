"""The rules that span several sections of a config. They follow what each type declares."""

from recpatch.config.root import Config
from recpatch.config.schema.base import KeyPath
from recpatch.errors import suggest

# A task's metrics sit beside these keys in a record of metrics.jsonl.
RECORD_KEYS = ("step", "split", "loss", "elapsed_s", "epoch", "rows")
_NEEDS_HISTORY = "needs data.history, which names the column of users and the column of times"


def check_across_sections(config: Config) -> None:
    """Raise a UserError for the first rule that the config breaks."""
    if not config.sparse_features:
        raise config.error(("features",), "at least one feature must have type id")
    for name in config.tasks:
        if name in RECORD_KEYS:
            problem = f"the metrics use this name; rename the task, and set column: {name}"
            raise config.error(("tasks", name), problem)
    _check_sequences(config)
    _check_shared_tables(config)
    _check_sharding(config)
    _check_model_needs(config)
    _check_negatives(config)
    _check_evaluation(config)
    _check_training_options(config)


def _check_sequences(config: Config) -> None:
    for name, feature in config.sequence_features.items():
        _require_single_id_feature(config, ("features", name, "of"), feature.of)
        if feature.is_history and not config.data.history:
            raise config.error(("features", name), _NEEDS_HISTORY)
    if config.data.split.by == "last" and not config.data.history:
        raise config.error(("data", "split", "by"), _NEEDS_HISTORY)


def _check_shared_tables(config: Config) -> None:
    features = config.sparse_features
    owners = [name for name, f in features.items() if f.lookup not in ("shared", "computed")]
    sharers = {name: f.shared_table for name, f in features.items() if f.shared_table}
    for name, owner in sharers.items():
        if owner not in owners:
            problem = f"not an id feature with a table of its own; {suggest(owner, owners)}"
            raise config.error(("features", name, "table"), problem)
    for name, owner in sharers.items():
        if not features[name].has_bags:
            continue
        pooling = features[name].pooling_mode
        if pooling != features[owner].pooling_mode:
            problem = (
                f"features that share a table must pool alike; give {owner} pooling: {pooling}"
            )
            raise config.error(("features", name, "table"), problem)
        if owner in config.sequence_tables:
            problem = "a sequence reads this table, so it can only be shared by single ids"
            raise config.error(("features", name, "table"), problem)


def _check_sharding(config: Config) -> None:
    for name, sharding in config.sharding.items():
        path = "sharding", name
        _require_sparse_feature(config, path, name)
        feature = config.sparse_features[name]
        if feature.shared_table:
            problem = f"it reads the table of {feature.shared_table}; shard that feature instead"
            raise config.error(path, problem)
        if sharding == "data_parallel" and (feature.host_cache or feature.dtype == "fp16"):
            raise config.error(path, "fp16 and host_cache are for sharded tables")
        if sharding == "table_row_wise" and name in config.sequence_tables:
            raise config.error(path, "TorchRec has no table_row_wise for sequences")


def _check_model_needs(config: Config) -> None:
    model = config.model
    if model.needs_sequence and not config.sequence_features:
        problem = f"{model.type} needs a feature of type history or sequence"
        raise config.error(("model", "type"), problem)
    if not model.is_retrieval_model:
        if config.retrieval:
            raise config.error(("model", "type"), "a retrieval task needs sasrec or two_tower")
        return
    item = _check_retrieval_task(config)
    if model.trains_on_windows:
        _check_windows(config, item)
    if model.has_own_table:
        _check_own_table(config, item)
    if model.has_item_tower:
        _check_item_tower(config)


def _check_retrieval_task(config: Config) -> str:
    """Return the task's item feature."""
    task = config.retrieval
    if task is None or len(config.tasks) > 1:
        raise config.error(("tasks",), f"{config.model.type} takes one task, of type retrieval")
    (name,) = config.tasks
    _require_catalogue(config, ("tasks", name, "item"), task.item)
    if config.data.sample_weight:
        raise config.error(("data", "sample_weight"), "a retrieval task takes no sample weights")
    if task.mask_seen and not config.data.history:
        raise config.error(("tasks", name, "mask_seen"), _NEEDS_HISTORY)
    return task.item


def _check_windows(config: Config, item: str) -> None:
    model = config.model.type
    if len(config.features) != 2 or not config.history_features:
        problem = f"{model} takes two features: {item}, and one {{type: history, of: {item}}}"
        raise config.error(("features",), problem)
    if config.data.split.interleaves_sets:
        problem = f"{model} would train on held-out rows through the histories; use {{by: last}}"
        raise config.error(("data", "split"), problem)


def _check_own_table(config: Config, item: str) -> None:
    model = config.model.type
    options = dict(config.features[item])
    for key in ("dim", "init", "frozen", "pretrained", "dtype", "host_cache"):
        if options.get(key):
            raise config.error(("features", item, key), f"{model} makes its own item table")
    if config.sharding:
        raise config.error(("sharding",), f"{model}'s item table is always vocabulary-parallel")


def _check_item_tower(config: Config) -> None:
    choices = [*config.sparse_features, *config.dense_features]
    for index, name in enumerate(config.model.item_tower_features):
        if name not in choices:
            problem = f"not an id or a number feature; {suggest(name, choices)}"
            raise config.error(("model", "item_features", index), problem)
        _reject_cross(config, name, "no tower can take a cross with the item")
    if set(config.features) <= config.item_features:
        problem = f"{config.model.type} needs a feature that is not the item's"
        raise config.error(("features",), problem)


def _check_negatives(config: Config) -> None:
    negatives = config.data.negatives
    if not negatives:
        return
    path = "data", "negatives"
    _require_catalogue(config, (*path, "item"), negatives.item)
    suitable = [task for task in config.pointwise_tasks.values() if task.takes_negatives]
    if len(config.tasks) != 1 or not suitable:
        raise config.error(path, "negatives go with one task, of type binary")
    for name in negatives.features:
        if name not in config.features:
            problem = f"no feature {name!r}; {suggest(name, config.features)}"
            raise config.error((*path, "features"), problem)
        _reject_cross(config, name, "a negative's item cannot be crossed")


def _check_evaluation(config: Config) -> None:
    train = config.train
    if not (config.data.eval or config.data.split.makes("eval")):
        problem = "needs an eval set, from data.eval or data.split"
        if train.eval_every:
            raise config.error(("train", "eval_every"), problem)
        if train.early_stopping:
            raise config.error(("train", "early_stopping"), problem)
        if train.plateau_metric:
            raise config.error(("train", "schedule", "decay"), problem)
    metrics = config.stopping_metrics()
    if train.early_stopping and train.early_stopping.metric not in metrics:
        problem = f"unknown metric; {suggest(train.early_stopping.metric, metrics)}"
        raise config.error(("train", "early_stopping", "metric"), problem)
    if train.plateau_metric and train.plateau_metric not in metrics:
        problem = f"unknown metric; {suggest(train.plateau_metric, metrics)}"
        raise config.error(("train", "schedule", "metric"), problem)


def _check_training_options(config: Config) -> None:
    if config.train.micro_batch_size and (reason := config.model.whole_batch_reason):
        raise config.error(
            ("train", "micro_batch_size"), f"this model needs whole batches: {reason}"
        )
    for name in config.penalized_bag_tables:
        if config.sharding.get(name) == "table_row_wise":
            problem = "with embedding_l2, a table of bags cannot be table_row_wise; use row_wise"
            raise config.error(("sharding", name), problem)
    if config.model.has_own_table and any(map(config.embedding_l2_of, config.sparse_features)):
        problem = "the dense optimizer trains this model's table; use its weight_decay instead"
        raise config.error(("train", "embedding_l2"), problem)


def _require_sparse_feature(config: Config, path: KeyPath, name: str) -> None:
    if name not in config.sparse_features:
        raise config.error(path, f"not an id feature; {suggest(name, config.sparse_features)}")


def _require_single_id_feature(config: Config, path: KeyPath, name: str) -> None:
    _require_sparse_feature(config, path, name)
    if config.sparse_features[name].has_bags:
        raise config.error(path, f"{name} must have one id in each row")


def _require_catalogue(config: Config, path: KeyPath, item: str) -> None:
    """The item feature's table must have a row for each item."""
    _require_single_id_feature(config, path, item)
    if config.table_owner(item).lookup not in ("vocabulary", "size"):
        raise config.error(path, "needs a vocabulary or a size, which is the catalogue")


def _reject_cross(config: Config, name: str, problem: str) -> None:
    feature = config.features[name]
    if feature.is_cross:
        raise config.error(("features", name, feature.used_columns()[0].key), problem)
