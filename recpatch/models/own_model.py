"""The model type for a user's plain `nn.Module`, whose constructor declares its options."""

import inspect
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import ConfigDict

from recpatch.config.schema.base import ConfigKeyError
from recpatch.config.schema.models import ModelConfig, RawKind
from recpatch.config.user_code import import_object
from recpatch.errors import suggest

if TYPE_CHECKING:
    from torch import nn

    from recpatch.models.interface import ModelSpec


class OwnModelConfig(ModelConfig):
    model_config = ConfigDict(extra="allow")
    placement_options: ClassVar = frozenset({"tensor_parallel", "expert_parallel"})

    @property
    def extra_columns(self) -> int:  # type: ignore[override]
        return getattr(self._module_class, "extra_columns", 0)

    @property
    def raw_columns(self) -> dict[str, RawKind]:  # type: ignore[override]
        return getattr(self._module_class, "raw_columns", {})

    @property
    def has_own_table(self) -> bool:  # type: ignore[override]
        return getattr(self._module_class, "has_own_table", False)

    @property
    def encodes_items(self) -> bool:  # type: ignore[override]
        return hasattr(self._module_class, "encode_items")

    @property
    def trains_on_windows(self) -> bool:  # type: ignore[override]
        return getattr(self._module_class, "trains_on_windows", False)

    def build(self, spec: "ModelSpec") -> "nn.Module":
        return self._module_class(spec, **self.options())

    def check_declarations(self) -> None:
        """The constructor's options have no declared types, and their defaults are not stored."""

    def check_buildable(self) -> None:
        from torch import nn

        cls = self._module_class
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            bases = "torch.nn.Module or recpatch.models.ModelConfig"
            raise ConfigKeyError(("type",), f"{self.type} is not a subclass of {bases}")
        signature = inspect.signature(cls)
        parameters = list(signature.parameters.values())
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            known = [*(parameter.name for parameter in parameters[1:]), "embedding_dim"]
            for key in sorted(self.options()):
                if key not in known:
                    problem = f"{self.type} takes no such key; {suggest(key, known)}"
                    raise ConfigKeyError((key,), problem)
        try:
            signature.bind("spec", **self.options())
        except TypeError as error:
            raise ConfigKeyError((), f"cannot call {self.type}(spec, ...): {error}") from None

    @property
    def _module_class(self) -> Any:
        return import_object(self.type)
