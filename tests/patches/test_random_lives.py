"""Draw a model and a life for it, and compare it with plain PyTorch after every event."""

import copy
import os
import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import recpatch
from recpatch.patches import apply, status
from tests.support.quantized import SERVING_PLANS, assert_served, quantized_outputs
from tests.support.random_models import SHARDINGS, draw_case, draw_step, possible_ids
from tests.support.ranks import on_ranks
from tests.support.tables import whole
from tests.support.twins import CLIPPINGS, LOOPS, OPTIMIZERS, Twins

EVENTS_IN_A_LIFE = 12


class Life:
    """All ranks draw the same events, since they share the seed."""

    def __init__(self, seed, folder):
        self.rng = rng = random.Random(seed)
        self.case = case = draw_case(seed, dist.get_world_size())
        self.folder = folder
        # FBGEMM has no plain Adagrad for variable batches.
        self.optimizer = rng.choice(["sgd", "rowwise"] if case.variable else list(OPTIMIZERS))
        self.is_pooled = case.tables[0].pooling is not None
        self.twins = Twins(
            case.tables,
            self.optimizer,
            weighted=case.weighted,
            zch_ids=possible_ids(None, case.tables, zch=True) if case.zch else (),
            freezable=[table.name for table in case.tables if rng.random() < 0.3],
            by_position=rng.random() < 0.5,
            # A pipeline sends a batch's ids ahead, before any layer has seen them.
            is_gated=case.weighted and not case.pipelined and rng.random() < 0.7,
        )

    def _steps(self, count):
        case, ranks = self.case, dist.get_world_size()
        options = case.tables, case.zch, case.weighted, case.variable
        return [draw_step(self.rng, ranks, *options) for _ in range(count)]

    def _how(self):
        # A pipeline takes over the model's lookups, so a model is run either by one or by hand.
        return "pipeline" if self.case.pipelined else self.rng.choice(LOOPS)

    def _moved(self, table):
        if self.case.zch or table.sharding == "data_parallel":
            return table
        return replace(table, sharding=self.rng.choice(SHARDINGS[:3]), shift=self.rng.randrange(3))

    def _train(self, micro_batches, **options):
        print(micro_batches, options, flush=True)
        self.twins.train(*self._steps(micro_batches), **options)

    def train(self):
        self._train(1, how=self._how())

    def accumulate(self):
        self._train(self.rng.randint(2, 3), how=self._how())

    def _train_by_hand(self, **options):
        if not self.case.pipelined:
            how = self.rng.choice([loop for loop in LOOPS if loop != "closure"])
            self._train(self.rng.randint(1, 2), how=how, **options)

    def clip(self):
        self._train_by_hand(clipping=self.rng.choice(CLIPPINGS))

    def scale(self):
        clipping = self.rng.choice([None, self.rng.choice(CLIPPINGS)])
        scaler = torch.amp.GradScaler("cpu")
        self._train_by_hand(clipping=clipping, scaler=scaler, overflows=self.rng.random() < 0.4)

    def give_up_a_step(self):
        if not self.case.pipelined:
            self.train()
            self.twins.give_up_a_step(*self._steps(1))

    def evaluate(self):
        self.twins.evaluate(*self._steps(4), pipelined=self.case.pipelined)

    def schedule(self):
        self.twins.set_rate(self.rng.choice([0.02, 0.05, 0.2]))

    def freeze(self):
        if self.twins.freezable:
            self.twins.toggle_frozen(self.rng.choice(self.twins.freezable))

    def reshard(self):
        if self.is_pooled and not self.case.zch and status()["resharding"].state != "not needed":
            tables = self.rng.sample(self.twins.tables, self.rng.randint(1, len(self.twins.tables)))
            self.twins.reshard([self._moved(table) for table in tables])

    def save_and_load(self):
        path = self.folder / f"checkpoint-{self.rng.random()}"
        recpatch.save_checkpoint(path, self.twins.model)
        self.twins.tables = [self._moved(table) for table in self.twins.tables]
        self.twins.use(self.twins.build())
        recpatch.load_checkpoint(path, self.twins.model)

    def copy(self):
        twins = self.twins
        if self.case.pipelined and twins.pipeline._model_attached:
            twins.pipeline.detach()
        original = twins.model
        before = [whole(original, f"{table.name}.weight") for table in twins.tables]
        twins.use(copy.deepcopy(original))
        self.train()
        for table, weight in zip(twins.tables, before):
            assert whole(original, f"{table.name}.weight").equal(weight), "the copy shares memory"

    def quantize(self):
        if self.case.zch:
            return
        tables, weighted = self.twins.tables, self.case.weighted
        trained = {table.name: whole(self.twins.model, f"{table.name}.weight") for table in tables}
        (sample,) = draw_step(self.rng, 1, tables, zch=False, weighted=weighted, variable=False)
        plans = SERVING_PLANS if self.is_pooled else SERVING_PLANS[:2]
        shardings = self.rng.choice([None, {t.name: self.rng.choice(plans) for t in tables}])
        outputs = quantized_outputs(
            tables, trained, sample.features(), weighted, shardings=shardings
        )
        assert_served(outputs, tables, self.twins.weights, sample)


EVENTS = [
    *(Life.train, Life.accumulate, Life.accumulate, Life.evaluate, Life.schedule, Life.freeze),
    *(Life.clip, Life.clip, Life.scale, Life.scale, Life.give_up_a_step),
    *(Life.reshard, Life.reshard, Life.save_and_load, Life.copy, Life.quantize),
]


def live(seed, folder):
    apply(skip=[] if seed // 3 % 3 else ["cpu_kernels"])
    life = Life(seed, folder)
    for event in [*life.rng.choices(EVENTS, k=EVENTS_IN_A_LIFE), Life.train]:
        print(event.__name__, flush=True)  # Shown if the test fails.
        event(life)
        life.twins.assert_same_weights(f"after {event.__name__}")


@pytest.mark.parametrize("seed", range(int(os.environ.get("RECPATCH_LIVES", 9))))
def test_a_model_stays_equal_to_plain_pytorchs_through_its_life(seed, tmp_path):
    on_ranks(1 + seed % 3, live, seed, tmp_path)
