"""The promise: the same losses on any number of ranks and under any plan, and the right ones."""

import math

import pytest
import torch
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from torch.nn.functional import binary_cross_entropy_with_logits, embedding_bag

from recpatch.models import ModelInputs, ModelSpec, TaskSpec
from tests.support import seams
from tests.support.runs import train

pytestmark = pytest.mark.usefixtures("one_cache")

SGD = ["train.dense_optimizer={type: sgd, lr: 0.05}", "train.sparse_optimizer={type: sgd, lr: 0.5}"]
SHARDINGS = ["table_wise", "row_wise", "column_wise", "data_parallel"]


def sharded(*kinds):
    return "sharding={{user: {}, item: {}, tags: {}}}".format(*(kinds * 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizers", "rank_counts"),
    [(SGD, [2, 3, 3, 2]), ([], [3, 2, 2, 3])],
    ids=["sgd", "default"],
)
def test_fifty_losses_agree_on_any_number_of_ranks_under_each_sharding(
    shop, optimizers, rank_counts
):
    """Each sharding meets both numbers of ranks, and both kinds of optimizer."""
    settings = [*optimizers, "train.max_steps=50", "train.eval_every=50"]
    alone = train(shop, *settings)
    assert len(alone.losses) == 50
    assert alone.losses[-2] < alone.losses[0] - 0.1
    for kind, ranks in zip(SHARDINGS, rank_counts, strict=True):
        run = train(shop, *settings, sharded(kind), ranks=ranks, name=kind)
        assert set(run.result["sharding"].values()) == {kind}
        assert run.losses == pytest.approx(alone.losses, abs=1e-4), (ranks, kind)
        assert run.result["test"]["rows"] == 400
        for task in ("clicked", "seconds"):
            assert run.result["test"][task] == pytest.approx(alone.result["test"][task], abs=1e-3)


class PlainTrainer:
    """The unsharded model in plain PyTorch, from the weights of a run that learned nothing."""

    def __init__(self, shop, settings, start):
        self.config = config = seams.load_config(shop, settings)
        self.data = seams.Prepared(shop, *settings)
        width = config.model.embedding_dim + (config.model.type == "deepfm")
        self.tables = {
            name: start[f"tables.plain.embedding_bags.t_{name}.weight"][:, :width]
            .clone()
            .requires_grad_()
            for name in ("user", "item", "tags")
        }
        tasks = {name: TaskSpec(task.type, 0.5, 1) for name, task in config.tasks.items()}
        self.model = config.model.build(
            ModelSpec(dict.fromkeys(self.tables, width), ["price"], tasks)
        )
        prefix = "objective.model."
        self.model.load_state_dict(
            {k.removeprefix(prefix): v for k, v in start.items() if k.startswith(prefix)}
        )
        self.sums = {name: torch.zeros_like(table) for name, table in self.tables.items()}
        self.spread = self.data.whole_set("train").labels[:, 1].numpy().std()

    def predict(self, batch):
        embeddings = {
            key: embedding_bag(
                ids,
                self.tables[key],
                lengths.cumsum(0) - lengths,
                mode=self.config.features[key].pooling,
            )
            for key, (ids, lengths) in batch.bags.items()
        }
        return self.model(ModelInputs(embeddings, batch.numbers)), batch.labels

    def losses(self, factors):
        train = self.config.train
        dense = torch.optim.SGD(self.model.parameters(), lr=0)
        for step, factor in enumerate(factors):
            outputs, labels = self.predict(self.data.step(step))
            loss = binary_cross_entropy_with_logits(outputs["clicked"], labels[:, 0])
            loss = loss + 0.5 * ((outputs["seconds"] - labels[:, 1]) / self.spread).square().mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(
                self.model.parameters(), train.clip_grad_norm or math.inf
            )
            dense.param_groups[0]["lr"] = factor * train.dense_optimizer.lr
            dense.step()
            dense.zero_grad()
            for name, table in self.tables.items():
                table.data -= factor * train.sparse_optimizer.lr * self.direction(name, table)
                table.grad = None
            yield loss.item()

    def direction(self, name, table):
        sparse, gradient = self.config.train.sparse_optimizer, table.grad
        if sparse.type == "sgd":
            return gradient
        if sparse.weight_decay:  # Only for the rows of the batch.
            gradient = gradient + sparse.weight_decay * table.data * gradient.any(1, keepdim=True)
        squares = gradient.square()
        self.sums[name] += (
            squares.mean(dim=1, keepdim=True) if sparse.type == "rowwise_adagrad" else squares
        )
        return gradient / (self.sums[name].sqrt() + (sparse.eps or 0.2 / 533))


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        (["model.type=deepfm", "train.clip_grad_norm=0.05"], [1] * 8),
        (
            [
                "model.type=dlrm",
                "train.sparse_optimizer={type: adagrad}",
                "train.schedule={warmup_steps: 4, decay: linear}",
            ],
            [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25],
        ),
        (
            [
                "model.type=dcnv2",
                "model.embedding_dim=1",
                "train.schedule={decay: cosine, final_factor: 0.2}",
            ],
            [0.2 + 0.8 * math.cos(math.pi * step / 16) ** 2 for step in range(8)],
        ),
        # 5 real columns in rows padded to 8, so averaging over the padding would show.
        (
            [
                "model.embedding_dim=4",
                "train.sparse_optimizer={type: rowwise_adagrad, eps: 1e-3, weight_decay: 0.05}",
            ],
            [1] * 8,
        ),
    ],
    ids=["deepfm-clipped", "dlrm-linear", "dcnv2-cosine", "rowwise-adagrad"],
)
def test_training_equals_plain_pytorch(shop, settings, factors):
    settings = [*SGD, *settings]
    still = ["train.dense_optimizer.lr=0", "train.sparse_optimizer.lr=0", "train.max_steps=1"]
    plain = PlainTrainer(shop, settings, train(shop, *settings, *still, name="start").weights())
    first = "column_wise" if "rowwise" in settings[-1] else "table_wise"
    run = train(shop, *settings, sharded(first, "data_parallel", "row_wise"), ranks=3)
    assert run.losses == pytest.approx(list(plain.losses(factors)), abs=1e-5)

    with torch.no_grad():
        outputs, labels = plain.predict(plain.data.whole_set("test"))
    found = run.result["test"]
    assert found["clicked"]["auc"] == pytest.approx(
        roc_auc_score(labels[:, 0], outputs["clicked"]), abs=1e-4
    )
    assert found["seconds"]["rmse"] == pytest.approx(
        root_mean_squared_error(labels[:, 1], outputs["seconds"]), abs=1e-4
    )
