"""Each shipped model trains on the device as on a CPU, and waits for it only where listed."""

import pytest

import recpatch
from recpatch.config.loader import load_config
from recpatch.data.batch import Batch
from recpatch.models import configs
from tests.support.devices import KIND, on_device, skip_without_tables
from tests.support.fast_forks import patch_for_this_call
from tests.support.overrides import MODELS, SEQUENCE_MODELS
from tests.support.runs import Run, train

SHORT = ["train.batch_size=21", "train.max_steps=2"]
UNSPLIT = ["model.tensor_parallel=false"]

# The functions in which the host waits for the GPU, by cause. docs/limits.md has the same causes.
SIZES = {"distributed/rank_group.py:RankGroup.all_gather_ints"}
LENGTHS = {"models/jagged.py:LengthGroups._group_by_length"}
IN_BATCH = {*SIZES, "tasks/retrieval.py:InBatchHead.training_loss"}
MICRO_BATCHES = {"data/batch.py:Batch.micro_batch"}
ROUTING = {
    "parallel/expert_dispatch.py:_plan_route",
    "parallel/expert_dispatch.py:dispatch",
    "parallel/experts.py:Experts._run_local_experts",
}
FULL_SOFTMAX = {
    *SIZES,
    "parallel/cross_entropy.py:_CrossEntropy.backward",
    "parallel/cross_entropy.py:vocab_parallel_cross_entropy",
    "parallel/embedding.py:VocabParallelEmbedding._lookup_on_owners",
    "parallel/embedding.py:VocabParallelEmbedding.forward",
    "parallel/logits.py:target_logits",
}
# Finding and admitting ids waits throughout, so this folder counts as one.
ZCH = "model_parallel/zch/"
# These keep what they have copied to the GPU, and so wait in a process's first step only.
ONCE = {"models/inputs.py:_index_tensor", "patches/_features.py:index_tensor"}

# The overrides of `shop`, which has hashed and vocabulary tables, and where a step waits.
CASES = {
    "deepfm": (MODELS["deepfm"] + UNSPLIT, set()),
    "dlrm": (MODELS["dlrm"] + UNSPLIT, set()),
    "dcnv2-with-options": (
        [
            "model={type: dcnv2, embedding_dim: 8, hidden: [8], dropout: 0.2, batch_norm: true}",
            "features.user={type: id, weights: timestamp, pooling: mean}",
            "sharding={user: row_wise, item: column_wise, tags: data_parallel}",
            "train.sparse_optimizer={type: adagrad}",
            *("train.embedding_l2=0.001", "train.average_weights=0.5", "train.clip_grad_norm=1"),
        ],
        set(),
    ),
    "din": (MODELS["din"] + UNSPLIT, set()),
    "finalmlp": (MODELS["finalmlp"] + UNSPLIT, set()),
    "mmoe": ([*MODELS["mmoe"], "model.expert_parallel=false"], ROUTING),
    "ple": (MODELS["ple"], set()),
    "tensor-parallel": ([*MODELS["deepfm"], "model.dropout=0.2", "model.batch_norm=true"], SIZES),
    "expert-parallel": (MODELS["mmoe"], ROUTING | SIZES),
    "compiled": (["train.compile=true", "model.dropout=0.2", "model.batch_norm=true"], set()),
    "micro-batches": (["train.micro_batch_size=11"], MICRO_BATCHES),
    "din-encoder": (SEQUENCE_MODELS["din-encoder"], LENGTHS),
    "two_tower": (MODELS["two_tower"], IN_BATCH),
    "sasrec": (MODELS["sasrec"], FULL_SOFTMAX | LENGTHS),
    "sasrec-sampled": (SEQUENCE_MODELS["sasrec-sampled"], {ZCH, *LENGTHS}),
    "hstu-sampled": (SEQUENCE_MODELS["hstu-sampled"], LENGTHS),
}


def test_every_shipped_model_has_a_case(shop):
    models = {type(load_config(shop, overrides).model) for overrides, _ in CASES.values()}
    shipped = {value for name, value in vars(configs).items() if name.endswith("Config")}
    assert models == {model for model in shipped if getattr(model, "module", None)}


@pytest.mark.parametrize("case", CASES)
def test_the_losses_are_a_cpus_and_a_step_waits_only_where_listed(shop, case):
    if case != "sasrec":
        skip_without_tables()
    overrides, listed = CASES[case]
    overrides = [*overrides, *SHORT]
    waits = on_device(recpatch.train, shop, overrides).waits
    expected = train(shop, *overrides, "train.compile=false", name="cpu")
    assert Run(shop["output_dir"]).losses == pytest.approx(expected.losses, abs=1e-4)

    waits = {name.removeprefix("recpatch/") for name in waits} - ONCE
    waits = {ZCH if name.startswith(ZCH) else name for name in waits}
    assert waits - listed == set()
    # One real GPU exchanges nothing, and torch's sync debug mode does not see every wait.
    if KIND == "pretend":
        assert listed - waits == set()


@pytest.mark.skipif(KIND == "cpu", reason="a CPU pins nothing")
def test_batches_come_to_the_device_from_pinned_memory(shop):
    def run():
        are_pinned, move = set(), Batch.to

        def recording_move(batch, device, non_blocking):
            # An empty tensor has no memory to pin.
            batch.map_tensors(lambda each: are_pinned.add(each.is_pinned() or not each.numel()))
            return move(batch, device, non_blocking)

        patch_for_this_call(Batch, "to", recording_move)
        recpatch.train(shop, [*MODELS["sasrec"], *SHORT])
        return are_pinned

    assert on_device(run, ranks=1).results == [{True}]
