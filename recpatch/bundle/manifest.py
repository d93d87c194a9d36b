"""The files of a bundle, and what `bundle.json` says. No file name comes from the bundle itself."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recpatch.config.registry import is_own_type, own_types
from recpatch.config.root import Config
from recpatch.config.user_code import import_object
from recpatch.errors import UserError
from recpatch.utils.filesystem import describe_missing

FORMAT_VERSION = 1

MANIFEST_FILE = "bundle.json"
ONNX_FILE = "model.onnx"
DENSE_FILE = "dense.safetensors"
FITTED_FILE = "fitted.safetensors"
CONTEXT_FILE = "context.safetensors"
_ANY_BUNDLE_FILE = re.compile(
    r"bundle\.json|model\.onnx(\.data)?|(dense|fitted|context|table-\d+)\.safetensors"
)


def table_file(config: Config, feature: str) -> str:
    return f"table-{list(config.sparse_features).index(feature)}.safetensors"


def is_bundle_or_empty(folder: Path) -> bool:
    """Whether replacing the folder would lose nothing but a bundle."""
    names = [path.name for path in folder.iterdir()]
    return not names or (MANIFEST_FILE in names and all(map(_ANY_BUNDLE_FILE.fullmatch, names)))


@dataclass(frozen=True)
class Manifest:
    config: Config
    step: int
    # Each one's file name and key column. Their rows are in CONTEXT_FILE.
    side_tables: list[tuple[str, str]]

    def save(self, folder: Path, **measurements: Any) -> None:
        contents = {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "config": self.config.model_dump(exclude_none=True, exclude={"train", "sharding"}),
            "side_tables": self.side_tables,
            **measurements,
        }
        (folder / MANIFEST_FILE).write_text(json.dumps(contents, indent=2) + "\n")

    @classmethod
    def load(cls, folder: Path, allow_code: bool) -> "Manifest":
        path = folder / MANIFEST_FILE
        if not path.is_file():
            reason = f"it has no {MANIFEST_FILE}" if folder.exists() else describe_missing(folder)
            if (folder / "run.json").exists():
                reason += "; `recpatch export` makes one of a run"
            raise UserError(f"{folder} is not a bundle: {reason}")
        with _reporting_damage(path):
            contents = json.loads(path.read_bytes())
            version = int(contents["format_version"])
        if version > FORMAT_VERSION:
            raise UserError(f"{folder} has format {version}, which needs a newer recpatch")

        # Validating the config would import these, so ask first.
        with _reporting_damage(path):
            references = own_types(contents["config"])
        if references and not allow_code:
            raise UserError(
                f"{folder} would import and run {', '.join(references)}; "
                "if you trust it, pass allow_code=True"
            )
        for reference in references:
            import_object(reference)

        with _reporting_damage(path):
            side_tables = [(name, key) for name, key in contents["side_tables"]]
            return cls(Config.model_validate(contents["config"]), contents["step"], side_tables)


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged") from None


def portable(config: Config) -> Config:
    """Return the config without paths, losses, metrics, or anything about ranks and training."""
    features = config.features | {name: f.portable() for name, f in config.sparse_features.items()}
    values = config.model_copy(update={"features": features}).model_dump(
        exclude_none=True,
        exclude={
            "train": True,
            "sharding": True,
            "data": {"root", "eval", "test", "join", "cache", "columns", "format", "on_bad_row"},
            "tasks": {"__all__": {"loss", "metrics"}},
            # A user's constructor may require all of its options.
            "model": set(() if is_own_type(config.model.type) else config.model.placement_options),
        },
    )
    data_format = {"day_first": config.data.day_first, "decimal": config.data.format.decimal}
    values["data"] |= {"train": "-", "format": data_format}
    return Config.model_validate({**values, "output_dir": "-"})
