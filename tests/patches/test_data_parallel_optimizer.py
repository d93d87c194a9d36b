import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch.testing import assert_close
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recpatch import patches
from tests.support.oracle import Sample, assert_matches, plain_lookup, probe_loss
from tests.support.proofs import proves, wrong
from tests.support.ranks import on_ranks
from tests.support.tables import RATE, Table, collection, shard, whole

OPTIMIZERS = {
    "sgd": {"optimizer": EmbOptimType.EXACT_SGD},
    "adagrad": {"optimizer": EmbOptimType.EXACT_ADAGRAD, "eps": 0.01},
    "rowwise": {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD},
    "rowwise_l2": {
        "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        "weight_decay": 0.3,
        "weight_decay_mode": WeightDecayMode.L2,
    },
}


def sample(step, rank):
    return Sample({"a": [[step, 5], [rank + 7]], "b": [[5], [step + rank, 11]]})


@proves(
    "data_parallel_optimizer",
    cases=[*((name, "sum") for name in OPTIMIZERS), ("adagrad", None)],
    stock_fails_with=wrong("data-parallel weights"),
)
def test_a_data_parallel_table_learns_as_a_sharded_one_does(optimizer, pooling):
    trained = []
    dense_parameters = []
    for sharding in ("table_wise", "data_parallel"):
        # A CPU decays the weights of a table with two features, and not those of one with one.
        tables = [Table("a", ["a"], sharding, pooling), Table("b", ["a", "b"], sharding, pooling)]
        torch.manual_seed(0)
        model = shard(collection(tables), tables, **OPTIMIZERS[optimizer])
        dense_parameters += in_backward_optimizer_filter(model.named_parameters())
        for step in range(4):
            probe_loss(model(sample(step, dist.get_rank()).features()), dist.get_rank()).backward()
            for group in model.fused_optimizer.param_groups:
                group["lr"] *= 0.5
            model.fused_optimizer.step()
        trained.append([whole(model, f"{name}.weight") for name in "ab"])
    assert_matches(*trained, "data-parallel weights")
    assert not dense_parameters


def test_adam_touches_only_the_rows_of_the_batch():
    def train():
        patches.apply(enable=["data_parallel_optimizer"])
        tables = [Table("t", ["a", "b"], "data_parallel")]
        model = shard(collection(tables), tables, optimizer=EmbOptimType.ADAM, eps=1e-12)
        plain = whole(model, "t.weight").requires_grad_()
        adam = torch.optim.SparseAdam([plain], lr=RATE, eps=1e-12)
        for step in range(4):
            probe_loss(model(sample(step, dist.get_rank()).features()), dist.get_rank()).backward()
            losses = [
                probe_loss(plain_lookup(tables, {"t": plain}, sample(step, r)), r) for r in (0, 1)
            ]
            plain.grad = torch.autograd.grad(sum(losses) / 2, plain)[0].to_sparse(1)
            adam.step()
        assert_close(whole(model, "t.weight"), plain)

    on_ranks(2, train)


def test_an_optimizer_that_it_cannot_follow_is_refused():
    def build():
        patches.apply(enable=["data_parallel_optimizer"])
        tables = [Table("t", ["a"], "data_parallel")]
        with pytest.raises(ValueError, match="'t' cannot follow its optimizer"):
            shard(collection(tables), tables, optimizer=EmbOptimType.LAMB)

    on_ranks(1, build)


@pytest.mark.parametrize(
    ("option", "value"),
    [("initial_accumulator_value", 3.0), ("lr_decay", 0.5), ("maximize", True), ("max_norm", 1.0)],
)
def test_an_option_that_it_cannot_follow_is_refused_by_name_unless_it_is_off(option, value):
    def build():
        patches.apply(enable=["data_parallel_optimizer"])
        tables = [Table("t", ["a"], "data_parallel")]
        with pytest.raises(ValueError, match=f"cannot follow its optimizer's {option}={value}"):
            shard(collection(tables), tables, **OPTIMIZERS["adagrad"], **{option: value})
        harmless = {option: type(value)(), "stochastic_rounding": True, "cache_load_factor": 0.5}
        shard(collection(tables), tables, **OPTIMIZERS["adagrad"], **harmless)

    on_ranks(1, build)
