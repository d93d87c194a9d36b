"""Give an optimizer that runs in the backward pass its own defaults, and not FBGEMM's."""

import inspect
from contextlib import ExitStack
from typing import Any

from recpatch.patches._record import BAGS, SEQUENCES, Hook, Original, Patch
from recpatch.patches._tables import overridden

# The options whose defaults differ, by torch's name, with FBGEMM's.
_FUSED_NAMES = {"lr": "learning_rate", "eps": "eps"}


def construct(
    original: Original,
    self: Any,
    module: Any,
    table_name_to_parameter_sharding: Any,
    env: Any,
    fused_params: dict[str, Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    with ExitStack() as stack:
        for weight in module.parameters():
            if len(getattr(weight, "_optimizer_classes", ())) == 1:
                (options,) = weight._optimizer_kwargs
                given = {**(fused_params or {}), **options}
                if defaults := _missing_defaults(weight._optimizer_classes[0], given):
                    completed = [{**defaults, **options}]
                    stack.enter_context(overridden(weight, "_optimizer_kwargs", completed))
        original(self, module, table_name_to_parameter_sharding, env, fused_params, *args, **kwargs)


def _missing_defaults(optimizer_class: type | None, given: dict[str, Any]) -> dict[str, float]:
    """Return the class's default for each option that the user gave under neither name."""
    if optimizer_class is None:
        return {}
    parameters = inspect.signature(optimizer_class).parameters
    defaults = {}
    for name, fused_name in _FUSED_NAMES.items():
        is_given = name in given or fused_name in given
        # TorchRec's placeholder classes have no defaults, and so stand for FBGEMM's.
        if not is_given and name in parameters and isinstance(parameters[name].default, float):
            defaults[name] = parameters[name].default
    return defaults


PATCH = Patch(
    fault=(
        "An optimizer that is applied in the backward pass gets FBGEMM's defaults once its table "
        "is fused: an `eps` of 1e-8 where both Adagrads have 1e-10, and a learning rate of 0.01 "
        "where SGD and Adam have 0.001."
    ),
    fix=(
        "An `eps` or a learning rate that neither the optimizer's options nor the sharder's "
        "`fused_params` give is the optimizer class's default."
    ),
    example="the step of `torch.optim.Adagrad` at 0.1, for a gradient of 1e-8",
    stock="0.05",
    right="0.099",
    hooks=tuple(Hook(f"{collection}.__init__", construct) for collection in (BAGS, SEQUENCES)),
)
