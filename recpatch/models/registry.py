"""From a config to a model, shipped or the user's own."""

import inspect
from typing import Any

import torch
from torch import nn

from recpatch.config.schema.root import Config
from recpatch.config.user_code import import_object
from recpatch.data.features.encoder import Encoder
from recpatch.distributed.rank_group import RankGroup
from recpatch.errors import UserError, suggest
from recpatch.models.dcnv2 import DCNv2
from recpatch.models.deepfm import DeepFM
from recpatch.models.din import DIN
from recpatch.models.dlrm import DLRM
from recpatch.models.interface import ModelSpec, SequenceSpec, TaskSpec
from recpatch.models.mmoe import MMoE
from recpatch.models.sasrec import SASRec
from recpatch.models.two_tower import TwoTower
from recpatch.parallel.base import ParallelModule

_SHIPPED: dict[str, type[nn.Module]] = {
    "deepfm": DeepFM,
    "dlrm": DLRM,
    "dcnv2": DCNv2,
    "din": DIN,
    "mmoe": MMoE,
    "sasrec": SASRec,
    "two_tower": TwoTower,
}


def model_class(config: Config) -> type[nn.Module]:
    kind = config.model.type
    found = _SHIPPED.get(kind) or import_object(config, ("model", "type"), kind)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise config.error(("model", "type"), f"{kind} is not a subclass of torch.nn.Module")
    return found


def check_model(config: Config) -> None:
    """Hold the model's keys against its constructor."""
    signature, options = inspect.signature(model_class(config)), config.model.options()
    parameters = list(signature.parameters.values())
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        known = [*(parameter.name for parameter in parameters[1:]), "embedding_dim"]
        for key in sorted(set(options) - set(known)):
            problem = f"{config.model.type} takes no such key; {suggest(key, known)}"
            raise config.error(("model", key), problem)
    try:
        signature.bind("spec", **options)
    except TypeError as error:
        problem = f"cannot call {config.model.type}(spec, ...): {error}"
        raise config.error(("model",), problem) from None


def build_model(config: Config, spec: ModelSpec) -> nn.Module:
    model = model_class(config)(spec, **config.model.options())
    if any(map(nn.parameter.is_lazy, model.parameters())):
        problem = "lazy layers cannot be distributed; take their sizes from the spec"
        raise config.error(("model", "type"), problem)
    if any(isinstance(m, ParallelModule) and not m.sums_losses for m in model.modules()):
        problem = "each rank has its own rows, so parallel layers need per_rank_batch=True"
        raise config.error(("model", "type"), problem + " or mode='per_rank'")
    return model


def describe_inputs(config: Config, encoder: Encoder, team: RankGroup) -> ModelSpec:
    extra = getattr(model_class(config), "extra_columns", 0)
    sequences = config.sequence_features
    item = config.retrieval.item if config.retrieval else ""
    return ModelSpec(
        embedding_dims={
            name: config.dim_of(name) + extra for name in (*config.id_features, *sequences)
        },
        numbers=config.number_columns,
        tasks={
            n: TaskSpec(config.tasks[n].type, *encoder.label_moments(n))
            for n in config.labelled_tasks
        },
        sequences={name: SequenceSpec(f.of, f.max_length) for name, f in sequences.items()},
        unpooled=tuple(
            n for n in config.id_features if config.table_of(n) in map(config.table_of, sequences)
        ),
        usual_dim=config.model.embedding_dim + extra,
        group=team,
        item=item,
        item_count=encoder.table_rows(item) if item else 0,
    )


def checked_output(outputs: Any, key: str, rows: int) -> torch.Tensor:
    """A wrong shape would otherwise broadcast against the labels, and train on nonsense."""
    if not isinstance(outputs, dict) or key not in outputs:
        found = f"the keys {list(outputs)}" if isinstance(outputs, dict) else type(outputs).__name__
        raise UserError(f"the model must return a dict with the key {key!r}, not {found}")
    shape = getattr(outputs[key], "shape", None)
    if shape not in ((rows,), (rows, 1)):
        found = f"shape {list(shape)}" if shape is not None else type(outputs[key]).__name__
        raise UserError(f"the model must give {key!r} one value a row, [{rows}], not {found}")
    return outputs[key].reshape(rows).float()
