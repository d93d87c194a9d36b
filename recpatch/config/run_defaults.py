"""The keys whose default has changed since a release. A run keeps the value that it began with.

A new run stores each of them, so a saved config that lacks one is from before the key existed.
"""

from recpatch.config.root import Config
from recpatch.config.schema.data import READER_VERSION


def as_saved(config: Config) -> Config:
    """Give the keys that a run's saved config lacks the only values that there were."""
    config = with_reader_version(config, 1)
    return _filled(config, "file_order", dict.fromkeys(config.pretrained_files, "training"))


def with_defaults(config: Config, saved: Config | None = None) -> Config:
    """Fill in the keys that a config leaves out, from the run that it resumes if there is one."""
    ties = "hidden" if config.hides_ties else "file_order"
    ids = {
        name: "all" if name in config.tables_with_all_pretrained_ids else "training"
        for name in config.pretrained_files
    }
    if saved:
        ties = (saved.data.history and saved.data.history.ties) or ties
        ids |= {name: file.ids for name, file in saved.pretrained_files.items() if file.ids}
    config = with_reader_version(config, saved.data.reader_rules if saved else READER_VERSION)
    if config.data.reader_rules == 1:  # Its runs do not store what the files have suggested.
        config = config.model_copy(update={"data": config.data.with_digit_dates(None)})
    return _filled(config, ties, ids)


def with_reader_version(config: Config, version: int) -> Config:
    """Set `data.reader_version`, unless the config has one."""
    if config.data.reader_version:
        return config
    data = config.data.model_copy(update={"reader_version": version})
    return config.model_copy(update={"data": data})


def _filled(config: Config, ties: str, ids: dict[str, str]) -> Config:
    data, features = config.data, dict(config.features)
    if data.history and not data.history.ties:
        data = data.model_copy(update={"history": data.history.model_copy(update={"ties": ties})})
    for name, file in config.pretrained_files.items():
        if not file.ids:
            pretrained = file.model_copy(update={"ids": ids[name]})
            features[name] = features[name].model_copy(update={"pretrained": pretrained})
    return config.model_copy(update={"data": data, "features": features})
