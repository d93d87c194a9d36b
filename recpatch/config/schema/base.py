"""What every part of the config shares."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from recpatch.errors import suggest

KeyPath = tuple[str | int, ...]

_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_MAX_RANGE = 10_000


class ConfigKeyError(ValueError):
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
                    raise ConfigKeyError((key,), f"unknown key; {suggest(key, cls.model_fields)}")
        return given


def expand_range(name: str, parent: KeyPath) -> list[str]:
    """`I{1..3}` names I1, I2 and I3, and `I{01..03}` names I01, I02 and I03."""
    found = _RANGE.search(name)
    if not found or parent not in (("features",), ("tasks",), ("sharding",)):
        return [name]
    first, last = int(found[1]), int(found[2])
    if not 0 <= last - first < _MAX_RANGE:
        raise ValueError(f"the range in {name!r} must count up, to at most {_MAX_RANGE:,} names")
    if _RANGE.search(name, found.end()):
        raise ValueError(f"{name!r} may hold only one range")
    width = len(found[1]) if found[1].startswith("0") else 1
    head, tail = name[: found.start()], name[found.end() :]
    return [f"{head}{number:0{width}}{tail}" for number in range(first, last + 1)]


def _whole(value: Any) -> Any:
    """People write `max_steps: 1e5`."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _import_path(value: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", value):
        raise ValueError(f"must look like package.module:name, not {value!r}")
    return value


NonNegativeInt = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
PositiveInt = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_whole)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
ImportPath = Annotated[str, Field(json_schema_extra={"pattern": ":"}), AfterValidator(_import_path)]
