"""Dropout, batch norm, the tables' L2 penalty, micro-batches, plateaus and averaged weights."""

import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import recpatch
from tests.support import seams
from tests.support.commands import cli
from tests.support.overrides import HISTORY, MODELS, PAST, STILL
from tests.support.runs import killed, mistake, train, verified

pytestmark = pytest.mark.usefixtures("one_cache")

SGD = ["train.dense_optimizer={type: sgd, lr: 0.02}", "train.sparse_optimizer={type: sgd, lr: 0.3}"]
REGULARIZED = ["model.dropout=0.3", "model.batch_norm=true", "train.embedding_l2=0.01"]
RECIPES = {
    "deepfm": [*MODELS["deepfm"], *REGULARIZED],
    # With seed 0, rounding tips one row over a ReLU's edge in the first step.
    "finalmlp": [*MODELS["finalmlp"], *REGULARIZED, "seed=1"],
    "din": [*MODELS["din"], *REGULARIZED],
    # Norms of two rows, one after another, amplify rounding. `verify` below covers that step.
    "mmoe": [*MODELS["mmoe"], *REGULARIZED, "train.max_steps=6"],
    "replicated_experts": [
        *MODELS["mmoe"],
        *REGULARIZED,
        "train.max_steps=6",
        "model.expert_parallel=false",
    ],
    "two_tower": [*MODELS["two_tower"], *REGULARIZED],
    "sasrec": [*MODELS["sasrec"], "model.dropout=0.3"],
}


@pytest.mark.parametrize("model", RECIPES)
def test_each_model_trains_alike_on_one_rank_and_on_three(shop, model):
    # Step 7 has 2 rows, so the third rank has none.
    alone, split = (train(shop, *RECIPES[model], *SGD, ranks=n, name=f"on{n}") for n in (1, 3))
    assert split.losses == pytest.approx(alone.losses, abs=1e-4)
    assert split.records("test")[0]["loss"] == pytest.approx(
        alone.records("test")[0]["loss"], abs=1e-4
    )


@pytest.mark.parametrize("model", ["finalmlp", "mmoe", "replicated_experts"])
def test_verify_holds_them_against_one_process(shop, model):
    report = verified(shop, *RECIPES[model], ranks=3)
    assert report, str(report)


class Plain(nn.Module):
    """A user's model of torch's layers and functions, which also drops values of flattened rows."""

    def __init__(self, spec):
        super().__init__()
        self.early = nn.Dropout(0.2, inplace=True)
        width = sum(spec.embedding_dims.values())
        layers = nn.Linear(width, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3)
        self.body = nn.Sequential(*layers, nn.Linear(8, 2))
        self.mix = nn.TransformerEncoderLayer(4, 2, 8)

    def forward(self, inputs):
        vectors = self.mix(torch.stack(list(inputs.embeddings.values()))).transpose(0, 1)
        vectors = nn.functional.dropout(vectors, 0.2, self.training)
        vectors = self.early(vectors.flatten(0, 1)).view(len(vectors), -1)
        return dict(zip(("clicked", "seconds"), self.body(vectors).unbind(dim=1)))


def test_torchs_layers_in_an_own_model_are_treated_alike_and_keep_their_keys(shop):
    own = f"model={{type: '{__name__}:Plain', embedding_dim: 4}}"
    alone, split = (train(shop, own, *SGD, ranks=n, name=f"on{n}") for n in (1, 3))
    assert split.losses == pytest.approx(alone.losses, abs=1e-4)
    prefix = "objective.model."
    saved = {k.removeprefix(prefix): v for k, v in split.weights().items() if k.startswith(prefix)}
    plain = Plain(recpatch.models.ModelSpec(dict.fromkeys("abc", 4), [], {}))
    plain.load_state_dict(saved)
    assert plain.body[1].num_batches_tracked == 8


def test_the_penalty_is_that_of_the_rows_weighted_by_their_rarity(shop):
    """In one step over all rows, the penalty of each row that is used is l2 / 2 times its norm."""
    common = [*HISTORY, PAST, *SGD, "train.batch_size=3200", "train.max_steps=1"]
    # Any penalty on bags changes their collection, and so their initial values.
    common += ["features.user={type: id, hash: 500}", "features.tags.embedding_l2=1e-30"]
    rates = ["train.embedding_l2=0.5", "features.tags.embedding_l2=2"]
    start = train(shop, *common, *STILL, name="start").weights()
    without = train(shop, *common, name="without")
    penalized = train(shop, *common, *rates, ranks=2, name="penalized")

    def table(weights, name):
        return next(value for key, value in weights.items() if key.endswith(f"t_{name}.weight"))

    users, _ = seams.Prepared(shop, *common).whole_set("train").bags["user"]
    is_used = torch.zeros(500, 1)
    is_used[users] = 1
    penalty = 0
    for name, l2, mask in (("user", 0.5, is_used), ("item", 0.5, 1), ("tags", 2, 1)):
        initial = table(start, name) * mask
        penalty += l2 / 2 * initial.square().sum().item()
        expected = table(without.weights(), name) - 0.3 * l2 * initial
        assert_close(table(penalized.weights(), name), expected)
    assert penalized.losses[0] == pytest.approx(without.losses[0] + penalty, rel=1e-5)
    assert 0 < is_used.sum() < 500


@pytest.mark.parametrize("model", ["deepfm", "din", "mmoe", "sasrec"])
def test_micro_batches_give_the_whole_batchs_losses(shop, model):
    recipe = [*MODELS[model], *SGD, "model.dropout=0.3", "train.clip_grad_norm=0.5"]
    recipe += {"mmoe": ["model.balance_weight=0"], "din": ["train.embedding_l2=0.01"]}.get(
        model, []
    )
    whole = train(shop, *recipe, name="whole")
    in_parts = train(shop, *recipe, "train.micro_batch_size=100", ranks=2)
    assert in_parts.losses == pytest.approx(whole.losses, abs=1e-5)


class CountsRows(nn.Linear):
    def __init__(self, spec):
        super().__init__(spec.embedding_dims["user"], 2)
        self.sizes = []

    def forward(self, inputs):
        self.sizes.append(len(inputs.numbers))
        return dict(zip(("clicked", "seconds"), super().forward(inputs.embeddings["user"]).T))

    def take_statistics(self):
        sizes, self.sizes = self.sizes, []
        return {"sizes": sizes}


def test_the_dense_model_sees_only_a_micro_batch_even_if_that_leaves_a_rank_without_rows(shop):
    recipe = [f"model={{type: '{__name__}:CountsRows'}}", "train.batch_size=7", *SGD]
    whole = train(shop, *recipe, name="whole")
    in_parts = train(shop, *recipe, "train.micro_batch_size=3", ranks=3)
    assert in_parts.records("train")[0]["sizes"] == [1, 1, 1]
    assert in_parts.losses == pytest.approx(whole.losses, rel=1e-5)


class Checkpointed(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(spec.embedding_dims["user"], 2), nn.Dropout(0.3))

    def forward(self, inputs):
        outputs = checkpoint(self.body, inputs.embeddings["user"], use_reentrant=True)
        return dict(zip(("clicked", "seconds"), outputs.T))


def test_micro_batches_give_the_same_losses_under_activation_checkpointing(shop):
    recipe = [f"model={{type: '{__name__}:Checkpointed'}}", "train.max_steps=3", *SGD]
    whole = train(shop, *recipe, name="whole")
    in_parts = train(shop, *recipe, "train.micro_batch_size=100", ranks=2)
    assert in_parts.losses == pytest.approx(whole.losses, rel=1e-5)


class OwnNorm(nn.BatchNorm1d):
    def __init__(self, spec):
        super().__init__(spec.embedding_dims["user"])

    def forward(self, inputs):
        return dict(zip(("clicked", "seconds"), super().forward(inputs.embeddings["user"]).T))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ([f"model={{type: '{__name__}:OwnNorm'}}"], "batch norm needs the whole batch"),
        (["model.batch_norm=true"], "batch norm needs the whole batch"),
        (MODELS["two_tower"], "each other's negatives"),
        (MODELS["mmoe"], "set model.balance_weight to 0"),
    ],
)
def test_what_needs_the_whole_batch_refuses_micro_batches(shop, overrides, cause):
    assert cause in mistake(recpatch.train, shop, [*overrides, "train.micro_batch_size=100"])


def test_a_plateau_cuts_the_rates_also_after_resuming(shop):
    recipe = ["train.schedule={decay: plateau, factor: 0.5, patience: 2, final_factor: 0.1}"]
    recipe += ["train.eval_every=1", "train.max_steps=30", "train.dense_optimizer.lr=0.3"]
    assert killed(shop, *recipe, "train.checkpoint_every=7", at=12).checkpoints == [7]
    run = train(shop, *recipe, ranks=2)
    expected, best, stalled = [0.3], float("inf"), 0
    for record in run.records("eval")[:-1]:
        stalled = 0 if record["loss"] < best else stalled + 1
        best = min(best, record["loss"])
        expected.append(
            max(expected[-1] / 2, 0.03) if stalled and stalled % 2 == 0 else expected[-1]
        )
    assert [record["lr"] for record in run.records("train")] == pytest.approx(expected)
    assert min(expected) < 0.1


def test_the_model_is_the_average_of_the_weights_that_training_went_through(shop, tmp_path):
    recipe = [*MODELS["deepfm"], "train.eval_every=2", "train.dense_optimizer.lr=0.02"]
    steps = [train(shop, *recipe, f"train.max_steps={n}", name="plain") for n in [1]]
    history = [steps[0].weights()]
    for count in range(2, 6):
        history.append(train(shop, *recipe, f"train.max_steps={count}", name="plain").weights())

    recipe += ["train.average_weights=0.5", "train.max_steps=5"]
    killed(shop, *recipe, ranks=2, at=3)
    run = train(shop, *recipe, ranks=3)
    assert run.losses == pytest.approx(steps[0].losses, abs=1e-5)
    factors = [0.5**age for age in range(4, -1, -1)]
    for key, value in run.weights().items():
        expected = sum(f * weights[key] for f, weights in zip(factors, history)) / sum(factors)
        assert_close(value, history[-1][key] if "tables" in key else expected, rtol=1e-4, atol=1e-5)

    assert cli("eval", run.folder, "--output", tmp_path / "eval.json") == 0
    evaluated = json.loads((tmp_path / "eval.json").read_text())["test"]["seconds"]
    assert evaluated == pytest.approx(run.result["test"]["seconds"], rel=1e-5)
    warm = train(shop, *recipe[:-2], *STILL, f"train.warm_start={run.folder}", name="warm")
    assert warm.result["test"]["seconds"] == pytest.approx(evaluated, rel=1e-5)
