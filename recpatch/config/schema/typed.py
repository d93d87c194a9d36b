"""The base classes of the sections that have a `type`: features, tasks and the model."""

from typing import Any, ClassVar, Literal, NamedTuple

from recpatch.config.schema.base import Section

# What a row of a column holds. Readers mend decimal commas in "number" and "numbers" columns.
ColumnKind = Literal["id", "number", "numbers", "other"]


class ColumnUse(NamedTuple):
    name: str
    # The config key that names the column, for error messages.
    key: str
    kind: ColumnKind


class TypedSection(Section):
    """A section whose class is chosen by its `type`, through a registry."""

    type: str


class ColumnReader(TypedSection):
    """A feature or a task: something that reads columns of the data."""

    # The options that do not change the encoded rows, and so need no new cache.
    options_outside_cache: ClassVar[frozenset[str]] = frozenset()

    def column_keys(self) -> dict[str, ColumnKind]:
        """Name the columns to read.

        Returns:
            For each option that names a column or a list of columns, what a row of it holds:
            "id", "number", "numbers" or "other". Options that are None are passed over.
        """
        return {"column": "other"}

    def used_columns(self) -> list[ColumnUse]:
        uses = []
        for key, kind in self.column_keys().items():
            value = getattr(self, key) or []
            names = [value] if isinstance(value, str) else value
            uses += [ColumnUse(name, key, kind) for name in names]
        return uses

    def cached_options(self) -> dict[str, Any]:
        """The options that the encoded rows depend on."""
        return self.model_dump(exclude=set(self.options_outside_cache))
