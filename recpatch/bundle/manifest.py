"""The files of a bundle, and what `bundle.json` says. No file name comes from the bundle itself."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from recpatch.config.schema.root import Config
from recpatch.errors import UserError
from recpatch.utils.filesystem import describe_missing

FORMAT_VERSION = 1
MANIFEST, ONNX = "bundle.json", "model.onnx"
DENSE, FITTED, CONTEXT = "dense.safetensors", "fitted.safetensors", "context.safetensors"
_OWN_FILE = re.compile(
    r"bundle\.json|model\.onnx(\.data)?|(dense|fitted|context|table-\d+)\.safetensors"
)


def table_file(config: Config, feature: str) -> str:
    return f"table-{list(config.id_features).index(feature)}.safetensors"


def holds_only_a_bundle(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()]
    return not names or (MANIFEST in names and all(map(_OWN_FILE.fullmatch, names)))


@dataclass(frozen=True)
class Manifest:
    config: Config
    step: int
    # Each one's file name and key. Their rows are in CONTEXT.
    side_tables: list[tuple[str, str]]

    def save(self, folder: Path, **more: Any) -> None:
        contents = {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "config": self.config.model_dump(exclude_none=True, exclude={"train", "sharding"}),
            "side_tables": self.side_tables,
            **more,
        }
        (folder / MANIFEST).write_text(json.dumps(contents, indent=2) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        if not (folder / MANIFEST).is_file():
            hint = "; `recpatch export` makes one of a run" * (folder / "run.json").exists()
            missing = f"it has no {MANIFEST}" if folder.exists() else describe_missing(folder)
            raise UserError(f"{folder} is not a bundle: {missing}{hint}")
        try:
            contents = json.loads((folder / MANIFEST).read_bytes())
            if (version := contents["format_version"]) <= FORMAT_VERSION:
                sides = [(name, key) for name, key in contents["side_tables"]]
                return cls(Config.model_validate(contents["config"]), contents["step"], sides)
        except (ValidationError, ValueError, LookupError, TypeError):
            raise UserError(f"{folder / MANIFEST} is damaged") from None
        raise UserError(f"{folder} has format {version}, which takes a newer recpatch")


def portable(config: Config) -> Config:
    """Without paths, losses, or anything about ranks and training."""
    values = config.model_dump(
        exclude_none=True,
        exclude={
            "train": True,
            "sharding": True,
            "data": {"root", "eval", "test", "join", "cache", "columns", "format", "on_bad_row"},
            "features": {"__all__": {"pretrained", "dtype", "host_cache"}},
            "tasks": {"__all__": {"loss"}},
        },
    )
    if ":" not in config.model.type:
        values["model"] = {k: v for k, v in values["model"].items() if not k.endswith("_parallel")}
    values["data"] |= {"train": "-", "format": {"day_first": config.data.day_first}}
    values["data"]["format"]["decimal"] = config.data.format.decimal
    return Config.model_validate({**values, "output_dir": "-"})
