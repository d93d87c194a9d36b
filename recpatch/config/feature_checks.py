"""Check that a config key names the right kind of feature. Each function raises a UserError."""

from recpatch.config.root import Config
from recpatch.config.schema.base import KeyPath
from recpatch.errors import suggest


def require_sparse_feature(config: Config, path: KeyPath, name: str) -> None:
    if name not in config.sparse_features:
        raise config.error(path, f"not an id feature; {suggest(name, config.sparse_features)}")


def require_single_id_feature(config: Config, path: KeyPath, name: str) -> None:
    require_sparse_feature(config, path, name)
    if config.sparse_features[name].has_bags:
        raise config.error(path, f"{name} must have one id in each row")


def require_ids_or_numbers(config: Config, path: KeyPath, names: list[str] | None) -> None:
    choices = [*config.sparse_features, *config.dense_features]
    for index, name in enumerate(names or ()):
        if name not in choices:
            problem = f"not an id or a number feature; {suggest(name, choices)}"
            raise config.error((*path, index), problem)


def require_catalogue(config: Config, path: KeyPath, item: str, remedy: str = "") -> None:
    """The item feature's table must have a row for each item."""
    require_single_id_feature(config, path, item)
    if config.table_owner(item).lookup not in ("vocabulary", "size"):
        raise config.error(path, f"needs a vocabulary or a size, which is the catalogue{remedy}")


def reject_cross(config: Config, name: str, problem: str) -> None:
    feature = config.features[name]
    if feature.is_cross:
        raise config.error(("features", name, feature.used_columns()[0].key), problem)
