"""The base classes of the sections that have a `type`: features, tasks and the model."""

import json
from typing import Any, ClassVar, Literal, NamedTuple, get_args

from recpatch.config.schema.base import ConfigKeyError, Section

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

    def check_declarations(self) -> None:
        """Raise `ConfigKeyError` for a mistake in a user's class that would only show later."""
        # Other ranks, checkpoints and bundles get the options as JSON, with their defaults.
        options = self.model_dump(exclude_none=True, warnings=False)
        for key, value in options.items():
            if not _survives_json(value):
                allowed = "finite numbers, text, lists, and dicts with text keys"
                raise ConfigKeyError((key,), f"an option may hold {allowed}, not {value!r:.60}")
        self.model_validate(options)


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

    def check_declarations(self) -> None:
        super().check_declarations()
        kinds = get_args(ColumnKind)
        for key, kind in self.column_keys().items():
            if key not in type(self).model_fields:
                problem = f"column_keys must name options, such as 'column'; {key!r} is not one"
                raise ConfigKeyError(("type",), problem)
            if kind not in kinds:
                problem = f"column_keys cannot give {key!r} the kind {kind!r}"
                raise ConfigKeyError(("type",), f"{problem}; choose from {', '.join(kinds)}")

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


def _survives_json(value: Any) -> bool:
    try:
        return json.loads(json.dumps(value, allow_nan=False)) == value
    except (TypeError, ValueError):
        return False
