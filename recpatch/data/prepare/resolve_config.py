"""Complete a config with what only its files can tell. Runs and bundles store the result."""

from recpatch.config.cross_checks import check_across_sections
from recpatch.config.root import Config
from recpatch.data.io.source import DataSource


def open_source(config: Config) -> DataSource:
    """Open a config's files and check their columns. The source's `config` is the complete one."""
    source = DataSource(config)
    list_columns = source.list_columns()
    features = {name: f.with_list_columns(list_columns) for name, f in config.features.items()}

    data = config.data
    if data.negatives:
        names = _item_features(source, data.negatives.item, data.negatives.features)
        negatives = data.negatives.model_copy(update={"features": names})
        data = data.model_copy(update={"negatives": negatives})

    model = config.model
    if config.retrieval:
        # In the query's tower, they would give the answer away.
        names = _item_features(source, config.retrieval.item, model.item_tower_features)
        model = model.with_item_tower_features(names)

    resolved = config.model_copy(update={"features": features, "data": data, "model": model})
    check_across_sections(resolved)
    return source.with_config(resolved)


def _item_features(source: DataSource, item: str, named: list[str]) -> list[str]:
    """Return the named features, and those that read the item's column or one joined on it."""
    config = source.config
    columns = source.columns_joined_on(config.sparse_features[item].column)
    readers = [name for name, f in config.features.items() if columns & set(f.value_columns)]
    return sorted({*named, *readers})
