"""The rules that span several sections of a config. They follow what each type declares."""

from recpatch.config.entities import check_entities
from recpatch.config.feature_checks import reject_cross, require_catalogue, require_sparse_feature
from recpatch.config.feature_roles import FeatureRoles
from recpatch.config.root import Config
from recpatch.config.sequence_checks import check_retrieval, check_sequences
from recpatch.errors import suggest

# A task's metrics sit beside these keys in a record of metrics.jsonl.
RECORD_KEYS = ("step", "split", "loss", "elapsed_s", "epoch", "rows")


def check_across_sections(config: Config) -> None:
    """Raise a UserError for the first rule that the config breaks."""
    if not config.sparse_features:
        raise config.error(("features",), "at least one feature must have type id")
    for name in config.tasks:
        if name in RECORD_KEYS:
            problem = f"the metrics use this name; rename the task, and set column: {name}"
            raise config.error(("tasks", name), problem)
    check_sequences(config)
    _check_shared_tables(config)
    _check_sharding(config)
    check_retrieval(config)
    _check_negatives(config)
    _check_evaluation(config)
    _check_training_options(config)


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
        require_sparse_feature(config, path, name)
        feature = config.sparse_features[name]
        if feature.shared_table:
            problem = f"it reads the table of {feature.shared_table}; shard that feature instead"
            raise config.error(path, problem)
        if sharding == "data_parallel" and (feature.host_cache or feature.dtype == "fp16"):
            raise config.error(path, "fp16 and host_cache are for sharded tables")
        if sharding == "table_row_wise" and name in FeatureRoles(config).unpooled_tables:
            problem = "TorchRec has no table_row_wise for sequences and other unpooled lookups"
            if name in config.penalized_bag_tables:
                problem = "with embedding_l2, a table of bags cannot be table_row_wise"
            raise config.error(path, f"{problem}; use row_wise")


def _check_negatives(config: Config) -> None:
    negatives = config.data.negatives
    if not negatives:
        return
    path = "data", "negatives"
    require_catalogue(config, (*path, "item"), negatives.item)
    suitable = [name for name, task in config.pointwise_tasks.items() if task.takes_negatives]
    if not suitable:
        raise config.error(path, "negatives need a task of type binary")
    if negatives.task and negatives.task not in suitable:
        raise config.error(
            (*path, "task"), f"not a binary task; {suggest(negatives.task, suitable)}"
        )
    for name in negatives.features:
        if name not in config.features:
            problem = f"no feature {name!r}; {suggest(name, config.features)}"
            raise config.error((*path, "features"), problem)
        reject_cross(config, name, "a negative's item cannot be crossed")


def _check_evaluation(config: Config) -> None:
    check_entities(config)
    if config.evaluation and config.evaluation.weighted and not config.data.sample_weight:
        raise config.error(("evaluation", "weighted"), "needs data.sample_weight")
    train = config.train
    if not (config.data.eval or config.data.split.makes("eval")):
        problem = "needs an eval set, from data.eval or a split such as data.split.eval=0.1"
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
    reason = config.model.whole_batch_reason
    if config.samples_negatives:
        reason = "its rows share the sampled negatives"
    if config.train.micro_batch_size and reason:
        raise config.error(
            ("train", "micro_batch_size"), f"this model needs whole batches: {reason}"
        )
    if config.has_own_table and any(map(config.embedding_l2_of, config.sparse_features)):
        problem = "the dense optimizer trains this model's table; use its weight_decay instead"
        raise config.error(("train", "embedding_l2"), problem)
