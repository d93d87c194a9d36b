"""Say what each feature describes: the row, the catalogue's items, or a history's events."""

from typing import NamedTuple

from recpatch.config.root import Config


class Lookup(NamedTuple):
    """One key of a batch that reads an embedding table."""

    feature: str
    # Whether its ids are those of the step's items, and not of its rows.
    is_of_items: bool = False


def event_key(history: str, feature: str) -> str:
    """Return the batch's key for a feature of a history's events."""
    return f"{feature} in {history}"


def item_key(feature: str) -> str:
    """Return the batch's key for a feature of the step's items."""
    return f"{feature} of each item"


class FeatureRoles:
    """Lists of features are in the config's order.

    Attributes:
        of_items: With sampled negatives, the features that an item's vector is made from.
        item_readers: The sequences and ids that get those vectors in place of a table's rows.
        of_events: For each history, the features that its events carry beside their id.
        of_rows: The features that the model gets for the row itself.
        timed: The histories whose events carry their time.
        jagged: The sequences that are not padded until an encoder has read them.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        features, model = config.features, config.model
        sequences = config.sequence_features
        self.of_items: list[str] = []
        self.item_readers: list[str] = []
        if config.retrieval and config.samples_negatives:
            item, item_features = config.retrieval.item, config.item_features
            self.of_items = [name for name in features if name in item_features]
            self.item_readers = [n for n in features if n != item and config.table_of(n) == item]

        self.of_events: dict[str, list[str]] = {}
        self.timed: list[str] = []
        hidden = set(self.of_items)
        has_times = bool(config.data.history and config.data.history.time)
        for name, history in config.history_features.items():
            only_in_events = set(history.event_features or ())
            if model.trains_on_windows:
                # Each position of a window is a row, so there are no features beside the events.
                only_in_events |= set(features) - set(sequences) - {history.of, *self.of_items}
            carried = only_in_events.union(history.item_features or ()).difference(self.of_items)
            self.of_events[name] = [feature for feature in features if feature in carried]
            hidden |= only_in_events
            if has_times and (history.reads_times or model.reads_times):
                self.timed.append(name)
        self.of_rows = [name for name in features if name not in hidden]
        self.jagged = [
            name
            for name, sequence in sequences.items()
            if model.takes_jagged_sequences
            or sequence.encoder
            or self.of_events.get(name)
            or name in self.timed
        ]

    @property
    def of_timelines(self) -> list[str]:
        """The features that the users' stored events have."""
        config = self._config
        names = {config.event_item, *(history.of for history in config.history_features.values())}
        names.update(*self.of_events.values())
        return [name for name in config.features if name in names]

    @property
    def lookups(self) -> dict[str, Lookup]:
        """By the batch's key, what reads the tables outside the dense model."""
        config = self._config
        if config.has_own_table:
            return {}
        sparse = config.sparse_features
        direct = set(self.of_rows).difference(self.item_readers)
        lookups = {n: Lookup(n) for n in (*sparse, *config.sequence_features) if n in direct}
        for history, names in self.of_events.items():
            lookups |= {event_key(history, name): Lookup(name) for name in names if name in sparse}
        for name in self.of_items:
            if name in sparse:
                lookups[item_key(name)] = Lookup(name, is_of_items=True)
        return lookups

    @property
    def unpooled_tables(self) -> set[str]:
        """The features whose table returns a vector for each id, and leaves the pooling to us."""
        config = self._config
        grouped = [*self.of_items, *(name for names in self.of_events.values() for name in names)]
        tables = {config.table_of(name) for name in grouped if name in config.sparse_features}
        return tables | config.sequence_tables | config.penalized_bag_tables
