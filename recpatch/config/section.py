"""What every part of the config shares."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from recpatch.errors import suggest

KeyPath = tuple[str | int, ...]


class ConfigMistake(ValueError):
    """What is wrong at `path`. Raised inside a section, the path starts from that section."""

    def __init__(self, path: KeyPath, problem: str) -> None:
        super().__init__(problem)
        self.path, self.problem = path, problem


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and cls.model_config["extra"] == "forbid":
            for key in given:
                if key not in cls.model_fields:
                    raise ConfigMistake((key,), f"unknown key; {suggest(key, cls.model_fields)}")
        return given


def _whole(value: Any) -> Any:
    """People write `max_steps: 1e5`."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _import_path(value: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", value):
        raise ValueError(f"must look like package.module:name, not {value!r}")
    return value


Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
ImportPath = Annotated[str, Field(json_schema_extra={"pattern": ":"}), AfterValidator(_import_path)]
