"""A sharded model with a dense part, and its twin in plain PyTorch, which take the same steps."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import recpatch
from recpatch import patches
from recpatch.patches.internal.tables import table_modules
from tests.support.oracle import assert_matches, plain_lookup, probe_loss
from tests.support.tables import (
    RATE,
    DistributedModelParallel,
    Lookup,
    collection,
    device,
    jagged,
    overwrite,
    plan_for,
    whole,
    zch_collection,
    zch_rows,
)

OPTIMIZERS = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}
# Large enough that rounding in a tiny gradient does not decide a whole Adagrad step.
EPS = 0.1
TOLERANCES = {"rtol": 1e-4, "atol": 1e-4}


class Model(Lookup):
    """Its gradients depend on its weights, so an update that comes too early shows."""

    def __init__(self, tables):
        super().__init__(tables)
        self.head = Head()

    def forward(self, features):
        return self.head(super().forward(features))


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.full((1,), 0.5))

    def forward(self, outputs):
        loss = probe_loss({k: (v * self.gain).sin() for k, v in outputs.items()}, dist.get_rank())
        return loss, {key: output.detach().clone() for key, output in outputs.items()}


class Twins:
    """Every method must be called on every rank. A step is a list with a Sample for each rank."""

    def __init__(
        self, tables, optimizer="sgd", *, weighted=False, zch_ids=(), freezable=(), rate=RATE
    ):
        if any(table.sharding == "data_parallel" for table in tables):
            patches.apply(enable=["data_parallel_optimizer"])
        self.tables = tables
        self.optimizer_name = optimizer
        self.weighted = weighted
        self.zch_ids = zch_ids
        self.freezable = freezable
        self.frozen = set(freezable)
        self.rate = self.first_rate = rate
        self.use(self.build())
        self.row_of_id = self._admit_ids() if zch_ids else None

        generator = torch.Generator().manual_seed(0)
        self.weights = {t.name: torch.randn(t.rows, t.dim, generator=generator) for t in tables}
        for table in tables:
            overwrite(self.model, table, self.weights[table.name])
            self.weights[table.name].requires_grad_()
        self.square_sums = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        self.gain = torch.full((1,), 0.5, requires_grad=True)

    def unsharded(self):
        return (zch_collection if self.zch_ids else collection)(self.tables, self.weighted)

    def planned(self, module):
        options = {"optimizer": OPTIMIZERS[self.optimizer_name], "eps": EPS}
        return plan_for(module, self.tables, learning_rate=self.first_rate, **options)

    def build(self):
        module = self.unsharded()
        for name in self.freezable:
            _weight_of(module, name).requires_grad_(False)
        model = DistributedModelParallel(Model(module), device=device(), **self.planned(module))
        for name in self.freezable:
            _weight_of(model.module.tables, name).requires_grad_(name not in self.frozen)
        return model

    def use(self, model):
        """Go on with this model, and with optimizers and a pipeline as a user would make them."""
        self.model = model
        dense = dict(in_backward_optimizer_filter(model.named_parameters()))
        self.dense = KeyedOptimizerWrapper(dense, lambda params: torch.optim.SGD(params, RATE))
        self.optimizer = CombinedOptimizer([model.fused_optimizer, self.dense])
        self._pipeline = None
        self.set_rate(self.rate)

    @property
    def pipeline(self):
        if self._pipeline is None:
            self._pipeline = TrainPipelineSparseDist(self.model, self.optimizer, device())
        return self._pipeline

    def _admit_ids(self):
        features = {feature for table in self.tables for feature in table.features}
        with torch.no_grad():
            self.model(jagged({feature: [list(self.zch_ids)] for feature in sorted(features)}))
        return {table.name: zch_rows(self.model, table) for table in self.tables}

    def set_rate(self, rate):
        self.rate = rate
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def toggle_frozen(self, name):
        self.frozen ^= {name}
        _weight_of(self.model.module.tables, name).requires_grad_(name not in self.frozen)

    def reshard(self, changed_tables):
        """`changed_tables` take the place of those with their names."""
        by_name = {table.name: table for table in changed_tables}
        self.tables = [by_name.get(table.name, table) for table in self.tables]
        plan = self.planned(self.unsharded())["plan"].plan["tables"]
        self.model.reshard({"tables": (0, {name: plan[name] for name in by_name})}, "tables")

    def train(self, *micro_batches, how="inside"):
        """Take one step. `how` is "pipeline", or where the forward pass is relative to no_sync."""
        batches = [step[dist.get_rank()].features() for step in micro_batches]
        remaining = iter(batches)
        if how != "pipeline":
            self.optimizer.zero_grad()
        for number, batch in enumerate(batches, start=1):
            if how == "outside":
                loss, outputs = self.model(batch)
            with recpatch.no_sync(self.model) if number < len(batches) else nullcontext():
                if how == "pipeline":
                    outputs = self.pipeline.progress(remaining)
                    loss = None
                elif how == "inside":
                    loss, outputs = self.model(batch)
                if loss is not None:
                    loss.backward()
            self._assert_outputs(outputs, micro_batches[number - 1])
            if number < len(batches):
                self.assert_same_weights("under no_sync")
        if how != "pipeline":
            self.optimizer.step()
        self._plain_step(micro_batches)
        self.assert_same_weights()
        self._adopt_rounding()

    def evaluate(self, *steps, pipelined=False):
        """Under a pipeline, the evaluation stops after its first batch."""
        batches = [step[dist.get_rank()].features() for step in steps]
        self.model.eval()
        with torch.no_grad():
            if pipelined:
                outputs = self.pipeline.progress(iter(batches))
            else:
                _, outputs = self.model(batches[0])
        self.model.train()
        self._assert_outputs(outputs, steps[0])

    def _assert_outputs(self, outputs, step):
        expected = plain_lookup(self.tables, self.weights, step[dist.get_rank()], self.row_of_id)
        assert_matches(outputs, expected, "outputs", **TOLERANCES)

    def _plain_step(self, micro_batches):
        loss = 0
        for step in micro_batches:
            for rank, sample in enumerate(step):
                outputs = plain_lookup(self.tables, self.weights, sample, self.row_of_id)
                activations = {key: (value * self.gain).sin() for key, value in outputs.items()}
                loss = loss + probe_loss(activations, rank) / len(step)
        gain_gradient, *gradients = torch.autograd.grad(loss, [self.gain, *self.weights.values()])
        self.gain.data -= self.rate * gain_gradient
        for (name, weight), gradient in zip(self.weights.items(), gradients):
            if name in self.frozen:
                continue
            if self.optimizer_name != "sgd":
                squares = gradient.square()
                is_row_wise = self.optimizer_name == "rowwise"
                self.square_sums[name] += squares.mean(1, keepdim=True) if is_row_wise else squares
                gradient = gradient / (self.square_sums[name].sqrt() + EPS)
            weight.data -= self.rate * gradient

    def _adopt_rounding(self):
        """Start the next step from equal weights, since training amplifies rounding errors."""
        self.gain.data.copy_(self.model.module.head.gain)
        for table in self.tables:
            actual, rows = self._sharded_rows(table)
            self.weights[table.name].data[rows] = actual

    def _sharded_rows(self, table):
        """Return a sharded table's rows, and which rows of the plain one they are."""
        actual = whole(self.model, f"{table.name}.weight")
        if not self.zch_ids:
            return actual, slice(None)
        rows_now, rows_then = zch_rows(self.model, table), self.row_of_id[table.name]
        actual = actual[[rows_now[raw_id] for raw_id in self.zch_ids]]
        return actual, [rows_then[raw_id] for raw_id in self.zch_ids]

    def assert_same_weights(self, when="after the step"):
        for table in self.tables:
            actual, rows = self._sharded_rows(table)
            assert_matches(actual, self.weights[table.name][rows], f"table {when}", **TOLERANCES)
        assert_matches(self.model.module.head.gain, self.gain, f"dense weight {when}", **TOLERANCES)


def _weight_of(module, name):
    return table_modules(getattr(module, "_embedding_module", module))[name].weight
