"""Each shipped model trains on the device as on a CPU, and waits for it only where listed."""

import inspect
import json
from pathlib import Path

import pytest

import recpatch
from recpatch.cli import main
from tests.support import seams
from tests.support.devices import KIND, on_device, skip_without_tables
from tests.support.fast_forks import patch_for_this_call
from tests.support.overrides import MODELS, SEQUENCE_MODELS
from tests.support.runs import ROOT, Run, train

pytestmark = pytest.mark.usefixtures("one_cache")

SHORT = ["train.batch_size=21", "train.max_steps=2"]
UNSPLIT = ["model.tensor_parallel=false"]

# Why the host waits for the GPU. docs/limits.md has the same causes.
SIZES = seams.WAITS["sizes"]
LENGTHS = seams.WAITS["lengths"]
IN_BATCH = seams.WAITS["in-batch"] | SIZES
MICRO_BATCHES = seams.WAITS["micro-batches"]
ROUTING = seams.WAITS["routing"]
FULL_SOFTMAX = seams.WAITS["full softmax"] | SIZES
# Finding and admitting ids waits throughout, so the folder of `ZchCollection` counts as one.
ZCH = "zch"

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


def test_every_shipped_model_has_a_case(shop, capsys):
    assert main(["schema"]) == 0
    schema = json.loads(capsys.readouterr().out)
    choices = [choice.get("$ref") for choice in schema["properties"]["model"]["anyOf"]]
    sections = [schema["$defs"][choice.rpartition("/")[2]] for choice in choices if choice]
    types = [section["properties"]["type"]["anyOf"][0] for section in sections]
    shipped = {each["const"] for each in types if "const" in each}
    assert {seams.load_config(shop, words).model.type for words, _ in CASES.values()} == shipped


def waiting_functions(waits):
    """Drop the files, so that a function may move. Its namesake in another file does not pass."""
    zch = Path(inspect.getfile(recpatch.ZchCollection)).parent
    assert zch.name == ZCH
    places = [wait.split(":") for wait in waits]
    names = [name for file, name in places if zch not in (ROOT / file).parents]
    assert len(set(names)) == len(names), waits
    return set(names) - seams.WAITS_ONCE | ({ZCH} if len(names) < len(places) else set())


@pytest.mark.parametrize("case", CASES)
def test_the_losses_are_a_cpus_and_a_step_waits_only_where_listed(shop, case):
    if case != "sasrec":
        skip_without_tables()
    overrides, listed = CASES[case]
    overrides = [*overrides, *SHORT]
    waits = on_device(recpatch.train, shop, overrides).waits
    expected = train(shop, *overrides, "train.compile=false", name="cpu")
    assert Run(shop["output_dir"]).losses == pytest.approx(expected.losses, abs=1e-4)

    waits = waiting_functions(waits)
    assert waits - listed == set()
    # One real GPU exchanges nothing, and torch's sync debug mode does not see every wait.
    if KIND == "pretend":
        assert listed - waits == set()


@pytest.mark.skipif(KIND == "cpu", reason="a CPU pins nothing")
def test_batches_come_to_the_device_from_pinned_memory(shop):
    def run():
        are_pinned = set()
        # An empty tensor has no memory to pin.
        seams.before_each_move(
            patch_for_this_call, lambda each: are_pinned.add(each.is_pinned() or not each.numel())
        )
        recpatch.train(shop, [*MODELS["sasrec"], *SHORT])
        return are_pinned

    assert on_device(run, ranks=1).results == [{True}]
