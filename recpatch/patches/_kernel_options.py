"""Optimizer options that FBGEMM's kernels accept and then ignore."""

from typing import Any

from fbgemm_gpu.split_embedding_configs import EmbOptimType

_WITHOUT_DECAY = (EmbOptimType.EXACT_SGD, EmbOptimType.SGD, EmbOptimType.EXACT_ADAGRAD)


def optimizer_of(table: Any) -> EmbOptimType:
    return (table.fused_params or {}).get("optimizer", EmbOptimType.EXACT_SGD)


def asks_for_optimizer(table: Any) -> bool:
    return bool({"optimizer", "learning_rate"} & set(table.fused_params or {}))


def ignored_options(table: Any, device_type: str) -> dict[str, str]:
    """Each option of a table's `fused_params` that has no effect, and why."""
    options, optimizer = table.fused_params or {}, optimizer_of(table)
    ignored = {}
    if options.get("momentum") and optimizer is not EmbOptimType.LARS_SGD:
        ignored["momentum"] = f"{optimizer.name} has none"
    if options.get("weight_decay"):
        mode = options.get("weight_decay_mode")
        is_rowwise = optimizer is EmbOptimType.EXACT_ROWWISE_ADAGRAD
        if optimizer in _WITHOUT_DECAY:
            ignored["weight_decay"] = f"{optimizer.name} has none; row-wise Adagrad and Adam do"
        elif is_rowwise and (mode is None or mode.name == "NONE"):
            ignored["weight_decay"] = "weight_decay_mode is not set"
        elif is_rowwise and device_type == "cpu" and _takes_fast_cpu_path(table):
            ignored["weight_decay"] = "a CPU leaves it out for a pooled fp32 table of one feature"
    return ignored


def _takes_fast_cpu_path(table: Any) -> bool:
    is_pooled = table.pooling.name != "NONE"
    return is_pooled and table.data_type.name == "FP32" and len(table.feature_names) == 1
