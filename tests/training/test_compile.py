"""`train.compile` gives the same losses, from one graph that is compiled once."""

from functools import partial
from unittest import mock

import pytest
import torch

import recpatch
from tests.support.overrides import HISTORY, MODELS, PAST, SEQUENCE_MODELS
from tests.support.ranks import on_ranks
from tests.support.runs import Run, killed, train

pytestmark = pytest.mark.usefixtures("one_cache")

SGD = ["train.dense_optimizer={type: sgd, lr: 0.05}", "train.sparse_optimizer={type: sgd, lr: 0.5}"]
WHOLE_MODELS = {
    name: [
        *(
            word.replace("_parallel=true", "_parallel=false").replace("lel: true", "lel: false")
            for word in overrides
        ),
        "model.dropout=0.2",
    ]
    for name, overrides in MODELS.items()
} | {name: SEQUENCE_MODELS[name] for name in ("hstu-sampled", "two_tower-sampled", "din-encoder")}
CALLS_DROPOUT = "model={type: 'tests.support.own_compiled:CallsDropout', embedding_dim: 4}"
FEW_EVENTS = [
    "features.past.where={column: clicked}",
    "features.past.encoder={type: sasrec}",
    "train.batch_size=2",
]


def compiled_run(config, overrides, ranks, backend="eager", fullgraph=True):
    """Return the losses, and on each rank how many graphs there were after each step."""
    if torch.__version__ < "2.13":
        pytest.skip("it takes torch 2.13")
    config = {**config, "output_dir": config["output_dir"] + "-compiled"}

    def run():
        graphs, counts = [], []

        def counting(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend(backend)(graph, inputs)

        with mock.patch(
            "torch.compile", partial(torch.compile, backend=counting, fullgraph=fullgraph)
        ):
            words = [*overrides, "train.compile=true"]
            recpatch.train(config, words, on_log=lambda record: counts.append(len(graphs)))
        return counts

    counts = on_ranks(ranks, run, deadline_s=300)[0]
    return Run(config["output_dir"]).losses, counts


@pytest.mark.parametrize("model", WHOLE_MODELS)
def test_a_model_is_one_graph_for_all_steps(shop, model):
    overrides = [*WHOLE_MODELS[model], *SGD, "train.batch_size=700", "train.max_steps=6"]
    losses, graphs = compiled_run(shop, overrides, ranks=1)
    assert losses == pytest.approx(train(shop, *overrides).losses, abs=1e-5)
    assert set(graphs) == {2 if "sampled" in model else 1}  # The item tower has its own.


@pytest.mark.parametrize(
    ("overrides", "is_one_graph"),
    [
        (["model.batch_norm=true", "model.dropout=0.2"], True),
        ([CALLS_DROPOUT, "train.micro_batch_size=300", "train.batch_size=600"], True),
        ([*MODELS["deepfm"], "model.dropout=0.2"], False),
        ([*MODELS["mmoe"], "model.dropout=0.2", "model.batch_norm=true"], False),
    ],
)
@pytest.mark.slow
def test_gradients_on_several_ranks(shop, overrides, is_one_graph):
    losses, graphs = compiled_run(shop, [*overrides, *SGD], 2, "aot_eager", is_one_graph)
    assert losses == pytest.approx(train(shop, *overrides, *SGD).losses, abs=1e-5)
    assert graphs[0] > 0
    assert len(set(graphs)) == 1


@pytest.mark.parametrize(
    ("overrides", "compiles"),
    [
        (["train.batch_size=1"], False),
        ([*HISTORY, PAST, *FEW_EVENTS], True),
    ],
    ids=["no-row", "few-events"],
)
def test_if_one_rank_cannot_run_compiled_none_does(shop, overrides, compiles):
    """DDP sends a bucket before the sums of batch norm, but only after a whole compiled graph."""
    overrides = [
        *overrides,
        "model={type: 'tests.support.own_compiled:HeadFirst', embedding_dim: 4}",
        *("train.dense_optimizer={type: sgd, lr: 1e-7}", "train.sparse_optimizer={type: sgd}"),
        *("data.split={eval: 0.001, test: 0.001}", "train.timeout_s=60"),
    ]
    losses, graphs = compiled_run(shop, overrides, 2, "aot_eager")
    assert losses == pytest.approx(train(shop, *overrides).losses, abs=1e-5)
    assert any(graphs) == compiles


@pytest.mark.slow
def test_a_run_resumes_with_torchs_own_compiler(shop):
    overrides = [*SGD, "model.dropout=0.2", "train.checkpoint_every=2"]
    killed(shop, *overrides, at=3)
    resumed = train(shop, *overrides, "train.compile=true")
    assert resumed.losses == pytest.approx(train(shop, *overrides, name="plain").losses, abs=1e-5)


def test_an_older_torch_trains_without_it(shop, monkeypatch, capfd):
    plain = train(shop, name="plain")
    monkeypatch.setattr(torch, "__version__", "2.10.0")
    monkeypatch.setattr(torch, "compile", None)
    assert train(shop, "train.compile=true").losses == plain.losses
    assert "train.compile needs torch 2.13" in capfd.readouterr().out
