"""`train`: optimizers, the schedule and the loop."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from recpatch.config.schema.base import (
    ConfigKeyError,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Section,
    Text,
)

# The values of `train` under which nothing is computed or sent in less than fp32.
FULL_PRECISION = {"precision": "fp32", "all_to_all": "fp32"}


class _Optimizer(Section):
    # For each type, the options that take effect, with their defaults.
    DEFAULTS: ClassVar[dict[str, dict[str, Any]]]
    IGNORED_BY: ClassVar[str]

    lr: NonNegativeFloat
    eps: PositiveFloat | None = None
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] | None = None
    momentum: Fraction | None = None
    weight_decay: NonNegativeFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_ignored_options(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kind = given.get("type", cls.model_fields["type"].default)
        if not isinstance(kind, str) or kind not in cls.DEFAULTS:
            return {"lr": 0, **given}  # So that the type is what gets reported.
        for option in given:
            if option != "type" and option in cls.model_fields and option not in cls.DEFAULTS[kind]:
                takers = [name for name, options in cls.DEFAULTS.items() if option in options]
                remedy = f"it works with {' or '.join(takers)}" if takers else "remove it"
                problem = f"{cls.IGNORED_BY} {kind} would ignore {option}; {remedy}"
                raise ConfigKeyError((option,), problem)
        return {**cls.DEFAULTS[kind], **given}


class DenseOptimizer(_Optimizer):
    IGNORED_BY = "torch's"
    DEFAULTS: ClassVar = {
        "adam": {"lr": 1e-3, "eps": 1e-8, "betas": [0.9, 0.999], "weight_decay": 0.0},
        "adamw": {"lr": 1e-3, "eps": 1e-8, "betas": [0.9, 0.999], "weight_decay": 0.01},
        "adagrad": {"lr": 0.01, "eps": 1e-8, "weight_decay": 0.0},
        "sgd": {"lr": 0.1, "momentum": 0.0, "weight_decay": 0.0},
    }
    type: Literal["adam", "adamw", "adagrad", "sgd"] = "adam"


class SparseOptimizer(_Optimizer):
    IGNORED_BY = "FBGEMM's"
    DEFAULTS: ClassVar = {
        "adagrad": {"lr": 0.05, "eps": None},
        "rowwise_adagrad": {"lr": 0.05, "eps": None, "weight_decay": 0.0},
        "adam": {"lr": 0.01, "eps": 1e-8, "betas": [0.9, 0.999], "weight_decay": 0.0},
        "sgd": {"lr": 1.0},
    }
    type: Literal["adagrad", "rowwise_adagrad", "adam", "sgd"] = "adagrad"


class Schedule(Section):
    """A factor on both learning rates."""

    warmup_steps: NonNegativeInt = 0
    decay: Literal["none", "linear", "cosine"] = "none"
    final_factor: Annotated[float, Field(ge=0, le=1)] = 0.0

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.final_factor and self.decay == "none":
            raise ConfigKeyError(("final_factor",), "needs a decay, linear or cosine")
        return self


class EarlyStopping(Section):
    metric: Text = "loss"
    patience: PositiveInt = 2


class TrainConfig(Section):
    batch_size: PositiveInt = 1024
    epochs: PositiveInt = 2
    max_steps: PositiveInt | None = None
    shuffle: bool = True
    dense_optimizer: DenseOptimizer = DenseOptimizer.model_validate({})
    sparse_optimizer: SparseOptimizer = SparseOptimizer.model_validate({})
    schedule: Schedule = Schedule()
    clip_grad_norm: PositiveFloat | None = None
    precision: Literal["fp32", "bf16"] = "fp32"
    all_to_all: Literal["fp32", "fp16", "bf16"] = "fp32"
    eval_every: PositiveInt | None = None
    early_stopping: EarlyStopping | None = None
    log_every: PositiveInt = 10
    checkpoint_every: PositiveInt | None = None
    keep_checkpoints: PositiveInt = 2
    warm_start: Text | None = None
    timeout_s: Annotated[float, Field(gt=0, le=86_000)] = 1800.0
    threads: PositiveInt | None = None
    profile: bool = False

    @property
    def eval_batch_size(self) -> int:
        return max(self.batch_size, 256)

    def total_steps(self, rows: int) -> int:
        return self.max_steps or self.epochs * -(-rows // self.batch_size)

    @property
    def sparse_eps(self) -> float:
        """About one row's gradient, so that Adagrad takes no full step for an id seen once."""
        return self.sparse_optimizer.eps or 0.2 / self.batch_size
