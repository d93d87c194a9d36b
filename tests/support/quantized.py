"""Quantize small collections, shard them for serving in one process, and bound their error."""

from contextlib import contextmanager

import torch
from torch.ao.quantization import PlaceholderObserver, QConfig
from torchrec import KeyedJaggedTensor
from torchrec.distributed import global_settings, sharding_plan
from torchrec.distributed.quant_embedding import QuantEmbeddingCollectionSharder
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.shard import _shard_modules
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.fx import symbolic_trace
from torchrec.inference.modules import DEFAULT_FUSED_PARAMS, quantize_inference_model
from torchrec.quant import embedding_modules as quant

from recpatch.patches.internal.tables import table_modules
from tests.support.oracle import assert_matches, plain_lookup
from tests.support.proofs import wrong
from tests.support.tables import CPU, Lookup, collection

# On a CPU, TorchRec cannot split a quantized table of sequences by column.
SERVING_PLANS = ("table_wise", "row_wise", "column_wise")
INT8 = QConfig(
    activation=PlaceholderObserver.with_args(dtype=torch.float32),
    weight=PlaceholderObserver.with_args(dtype=torch.qint8),
)


def quantized_outputs(
    tables, weights_by_table_name, features, weighted=False, *, shardings=None, dtype=torch.int8
):
    """Quantize tables that hold the given weights, and return their output for each key.

    `features` is a KeyedJaggedTensor, and `shardings` is as for `sharded_for_serving`. No process
    group is needed. `assert_served` compares the result with plain PyTorch.
    """
    model = quantized_model(tables, weights_by_table_name, weighted, dtype=dtype)
    if not shardings:
        return model(features)
    with serving_on_cpu():
        return sharded_for_serving(model, shardings)(features)


def quantized_model(tables, weights, weighted=False, *, dtype=torch.int8, **options):
    """Return a quantized `Lookup` of tables that hold `weights`, by table name."""
    model = Lookup(filled(collection(tables, weighted, CPU), weights))
    return quantize(model, dtype, **options)


def random_weights(tables, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {table.name: torch.randn(table.rows, table.dim, generator=generator) for table in tables}


def filled(module, weights):
    """Copy `weights`, by table name, into an unsharded collection, and return it."""
    for name, table in table_modules(getattr(module, "_embedding_module", module)).items():
        table.weight.data.copy_(weights[name].detach())
    return module


def quantize(model, dtype=torch.int8, **options):
    for module in model.modules():  # Only tables in this layout can be split by row or column.
        quant.quant_prep_enable_quant_state_dict_split_scale_bias(module)
    return quantize_inference_model(model, quantization_dtype=dtype, **options)


def sharded_for_serving(model, shardings, *, ranks=2, sharder=None, load=True):
    """Shard a quantized `Lookup`. `shardings` maps each table's name to one of `SERVING_PLANS`.

    Call it, and the result, under `serving_on_cpu`. With `load`, the unsharded model's state dict
    is loaded after sharding.
    """
    if sharder is None and isinstance(model.tables, quant.EmbeddingCollection):
        sharder = QuantEmbeddingCollectionSharder(dict(DEFAULT_FUSED_PARAMS))
    elif sharder is None:
        sharder = QuantEmbeddingBagCollectionSharder(dict(DEFAULT_FUSED_PARAMS))
    placements = {
        name: _placement(sharding, index, ranks)
        for index, (name, sharding) in enumerate(shardings.items())
    }
    plan = sharding_plan.construct_module_sharding_plan(
        model.tables, placements, sharder, local_size=ranks, world_size=ranks, device_type="cpu"
    )
    # The kernels' own buffers describe the unsharded layout.
    state = {key: value for key, value in model.state_dict().items() if ".tbes." not in key}
    environment = ShardingEnv.from_local(ranks, 0)
    model = _shard_modules(model, environment, CPU, ShardingPlan({"tables": plan}), [sharder])
    if load:
        model.load_state_dict(state, strict=False)
    return model


@contextmanager
def serving_on_cpu():
    """Without this setting, TorchRec puts the shards of a quantized table on GPUs."""
    previous = global_settings.get_propogate_device()
    global_settings.set_propogate_device(True)
    try:
        yield
    finally:
        global_settings.set_propogate_device(previous)


def _placement(sharding, index, ranks):
    rank = index % ranks
    if sharding == "table_wise":
        return sharding_plan.table_wise(rank=rank)
    if sharding == "row_wise":
        return sharding_plan.row_wise()
    return sharding_plan.column_wise(ranks=[rank, (rank + 1) % ranks])


class _Typed(torch.nn.Module):
    """Names the type of its input, which TorchScript needs."""

    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, features: KeyedJaggedTensor):
        return self.tables(features)


def deployed(model):
    """Return a quantized `Lookup` as traced by torch.fx, and as that trace scripted."""
    traced = symbolic_trace(_Typed(model.tables))
    return Lookup(traced), Lookup(torch.jit.script(traced))


def served_wrong(key):
    """The failure of `assert_served` when the values for `key` are the first that are wrong."""
    return wrong(f"served output {key!r}")


def assert_served(outputs, tables, weights, sample, *, bits=8, row_of_id=None):
    """Assert that `outputs` are plain PyTorch's for a `Sample`, within the quantization error.

    The sample's weights must not be negative. `bits` is 16 or 32 for tables of floats.
    """
    weights = {name: weight.detach() for name, weight in weights.items()}
    errors = {name: _row_errors(weight, bits) for name, weight in weights.items()}
    expected = plain_lookup(tables, weights, sample, row_of_id)
    allowed = plain_lookup(tables, errors, sample, row_of_id)
    assert set(outputs) == set(expected), "wrong output keys"
    for key in sorted(expected):
        output = outputs[key].float()
        nearest = expected[key]
        if output.shape == nearest.shape:
            nearest = output.clamp(nearest - allowed[key], nearest + allowed[key])
        assert_matches(output, nearest, f"served output {key!r}", rtol=1e-5, atol=1e-5)


def _row_errors(weight, bits):
    """Return how far quantizing may move each value."""
    if bits == 32:
        return torch.zeros_like(weight)
    # Values, or a row's scale and offset, are rounded to fp16.
    rounding = weight.abs().amax(dim=1, keepdim=True) * 2**-9
    if bits == 16:
        return rounding.expand_as(weight)
    spread = weight.amax(dim=1, keepdim=True) - weight.amin(dim=1, keepdim=True)
    half_step = spread / (2**bits - 1) / 2
    return (half_step + rounding).expand_as(weight)
