"""The tables that a config's features read."""

from dataclasses import dataclass
from urllib.parse import quote

from recpatch.config.schema.features import TableFeature
from recpatch.config.schema.root import Config
from recpatch.data.features.encoder import Encoder
from recpatch.models.interface import ModelSpec
from recpatch.models.registry import model_class


@dataclass(frozen=True)
class TableSpec:
    feature: str
    config: TableFeature
    rows: int
    # The columns that the model sees.
    width: int
    # Every feature that looks it up, and whether any of them is a sequence or has weights.
    readers: list[str]
    has_sequences: bool
    has_weights: bool

    @property
    def name(self) -> str:
        # A module's name may hold no dot, nor be that of a method such as `items`.
        return "t_" + quote(self.feature, safe="").replace(".", "%2E")

    @property
    def key(self) -> str:
        """Of its weight in the network's state dict."""
        inner = "._embedding_module" if self.config.zch else ""
        kind = "embeddings" if self.has_sequences else "embedding_bags"
        return f"tables.{self.collection}{inner}.{kind}.{self.name}.weight"

    @property
    def padded_width(self) -> int:
        """FBGEMM wants multiples of 4. The padding starts at zero and stays there."""
        return -(-self.width // 4) * 4

    @property
    def collection(self) -> str:
        kind = "zch" if self.config.zch else "plain"
        # A collection of sequences takes only tables of one width.
        return kind + (
            f"_sequences_{self.padded_width}"
            if self.has_sequences
            else "_weighted" * self.has_weights
        )


def describe_tables(config: Config, encoder: Encoder, spec: ModelSpec) -> list[TableSpec]:
    if getattr(model_class(config), "has_own_table", False):
        return []
    tables = []
    for name, feature in config.id_features.items():
        if readers := [other for other in spec.embedding_dims if config.table_of(other) == name]:
            sequences = any(reader in spec.sequences for reader in readers)
            weights = any(getattr(config.features[reader], "weights", None) for reader in readers)
            rows, width = encoder.table_rows(name), spec.embedding_dims[name]
            tables.append(TableSpec(name, feature, rows, width, readers, sequences, weights))
    return tables
