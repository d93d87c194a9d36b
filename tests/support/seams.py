"""All that the end-to-end tests know of recpatch's inside. When code moves, only this file follows.

Add to it only what no command, public name, config key or documented file gives.
"""

from functools import partial
from pkgutil import resolve_name
from types import SimpleNamespace

import numpy as np

from recpatch.bundle.manifest import Manifest
from recpatch.config.root import Config as Config
from recpatch.config_io.loader import load_config as load_config  # Its attributes are config keys.
from recpatch.data.batch import Batch
from recpatch.data.collate import rank_batch
from recpatch.data.dataset import prepare_dataset
from recpatch.data.prepare.resolve_config import open_source
from recpatch.data.source import BatchLoader, CachedBatches
from recpatch.data.windows import QUERY_POSITIONS, TARGETS
from recpatch.distributed import groups
from recpatch.distributed.failures import RankFailed as RankFailed
from recpatch.distributed.world import batch_scheduling as batch_scheduling
from recpatch.distributed.world import join_world
from recpatch.features.events import Events
from recpatch.features.input_columns import InputColumns as InputColumns
from recpatch.inference.commands import compare
from recpatch.inference.evaluate import shuffled_order as shuffled_order
from recpatch.install.diagnosis import Diagnosis as Diagnosis
from recpatch.install.machine import has_nvidia_driver as has_nvidia_driver
from recpatch.patches import _record, _registry
from recpatch.read.ids import id_codes as id_codes
from recpatch.read.write import table_writer as table_writer
from recpatch.runs.checkpoints import TrainerCheckpoint
from recpatch.runs.trained_run import TrainedRun
from recpatch.sharded.checkpoint.saved import SavedCheckpoint
from recpatch.tasks.dense_model import DenseModel
from recpatch.training.network import PipelinedBatch

# Constants that a test sets, with `monkeypatch.setattr(seams.NAME, value)`.
BLOCK_ROWS_OF_PARQUET = "recpatch.read.columnar._BLOCK_ROWS"
BLOCK_ROWS_ON_DISK = "recpatch.data.spill.BLOCK_ROWS"
DOCTORS_PATIENCE_S = "recpatch.sharded.probes.PATIENCE_S"
CALLS_PER_FULL_SEARCH = "recpatch.distributed.world._CALLS_PER_FULL_SEARCH"
LARGE_ALLOCATION_BYTES = "recpatch.cpu_tuning.allocator._LARGE_BYTES"
MAX_EVENTS_OF_RULES = "recpatch.tasks.rules._MAX_COUNTED"
MAX_REPLICATED_VALUES = "recpatch.training.plan.MAX_REPLICATED_VALUES"
MIN_BACKGROUND_SAVE_BYTES = "recpatch.training.trainer._MIN_BACKGROUND_SAVE_BYTES"
MIN_START_UP_TIMEOUT_S = "recpatch.training.api._MIN_START_UP_TIMEOUT_S"
MOVIELENS_CHECKSUMS = "recpatch.example_data.CHECKSUMS"
MOVIELENS_URL = "recpatch.example_data.URL"
PIECE_BYTES = "recpatch.read.table.PIECE_BYTES"
SECONDS_BETWEEN_CHECKPOINTS = "recpatch.training.trainer._SECONDS_BETWEEN_CHECKPOINTS"
SEEN_PAIRS_AT_ONCE = "recpatch.tasks.index._PAIRS_AT_ONCE"
STREAM_ORDER = "recpatch.data.stream.order"  # The module with the sizes of windows.
WATCHDOG_GRACE_S = "recpatch.distributed.watchdog.GRACE_S"

# Functions that a test replaces, or precedes with `call_before`.
DIAGNOSE_MACHINE = "recpatch.cli.doctor_ranks.diagnose"
FINISH_BUNDLE = "recpatch.bundle.manifest.Manifest.save"
MAKE_BATCH = "recpatch.data.source.rank_batch"  # (config, rows, row numbers, rank, ranks)
OPEN_TABLE_OF_BUNDLE = "recpatch.bundle.scorer.StoredTable"
RECORD_INITIAL_VALUES = "recpatch.patches.initial_values.new.record"
SAVE_TENSOR = "recpatch.sharded.checkpoint.writer._BlockPlanner.resolve_data"  # (self, WriteItem)
VERIFY_CHECKPOINT = "recpatch.sharded.checkpoint.folder.verify"
WRITE_CHECKPOINT_FILE = "recpatch.sharded.checkpoint.storage.Folder.write"  # (folder, name, blocks)
WRITE_REPORT = "recpatch.report.reporter.write_report"
REAL_WRITE_REPORT = "recpatch.report.html_report.write_report"


def call_before(patch, name, function):
    """Have `function` called with the arguments of each call of the named one, just before it."""
    original = resolve_name(name)

    def both(*args, **kwargs):
        function(*args, **kwargs)
        return original(*args, **kwargs)

    patch.setattr(name, both)


class Prepared:
    """A config's rows as its model gets them, for an oracle to compute on."""

    def __init__(self, config, *overrides):
        self._dataset = prepare_dataset(open_source(load_config(config, overrides)))
        self._config = self._dataset.encoder.layout
        self.sizes = {name: len(rows) for name, rows in self._dataset.sets.items()}

    def whole_set(self, name):
        rows = self._dataset.sets[name]
        return _plain(rank_batch(self._config, rows, np.arange(len(rows)), 0, 1))

    def step(self, step):
        return _plain(CachedBatches(self._dataset).of_rank(step, 0, 1))


def _plain(batch):
    """`bags` has each feature's rows in its table, and how many of them each row of data has."""
    bags = {key: batch.feature(key) for key in batch.keys}
    found = SimpleNamespace(bags=bags, numbers=batch.numbers, labels=batch.labels)
    found.event_numbers = {name: events.numbers for name, events in batch.events.items()}
    found.event_times = {name: events.times for name, events in batch.events.items()}
    if batch.items:
        found.negatives = drawn_negatives(batch)
    return found


def drawn_negatives(batch):
    negatives = batch.items.negatives
    repeats = negatives.log_repeats.exp().round().long()
    return batch.items.positions[negatives.places].repeat_interleave(repeats).tolist()


def fitted_arrays(checkpoint):
    """Return what a run has fitted on its data, under the keys that its checkpoint stores."""
    return TrainerCheckpoint.of(SavedCheckpoint(checkpoint)).encoder.fitted


def renew_checksums(bundle):
    Manifest.load(bundle, allow_code=False).save(bundle)


def whole_comparison(a, b, data=None, by=()):
    """Return all that `compare` prints of two runs, unrounded. Its result holds only a part."""
    with join_world() as world:
        runs = [TrainedRun(run.folder, [], world, allow_code=True) for run in (a, b)]
        return compare(world, *runs, data and str(data), None, by=by)


# For fast forks. These modules run the command, or load large libraries that few tests need.
NOT_PRELOADED = ("__main__", "charts", "onnx_export", "serving")
SYS_OF_PATCHES = "recpatch.patches._sites.sys"


def hooked_functions():
    return [hook.target for patch in _registry.catalogue().values() for hook in patch.hooks]


def reset_patches(may_stay=False):
    """With `may_stay`, they stay applied if that is all that has been chosen."""
    if _registry._choices not in (_registry._Choices(), may_stay and _registry._Choices("on")):
        _registry.revert()
        _registry._choices = _registry._Choices()
    _record._warned.clear()


# For the pretend GPU.
SELECT_DEVICE = "recpatch.distributed.world._select_device"
PIN_BATCH = "recpatch.training.model._pinned"
DEVICE_OF_GROUP = "recpatch.distributed.groups.collective_device"
GROUP_ON_HOST = "recpatch.distributed.groups.on_cpu"
GLOO_GROUP_FOR = "recpatch.distributed.groups._gloo_group_for"
FILE_THAT_PASSES_CALLS_ON = "/allocator.py"
TRAINING_LOOP = "Trainer._train_until"
BETWEEN_STEPS = {"Trainer._log_training", "Trainer._save"}
# The functions in which the host waits for the GPU, by cause, in whichever file they stand.
WAITS = {
    "sizes": {"RankGroup.all_gather_ints"},
    "lengths": {"LengthGroups._group_by_length"},
    "in-batch": {"InBatchHead.training_loss"},
    "micro-batches": {"Batch.micro_batch"},
    "routing": {"_plan_route", "dispatch", "Experts._run_local_experts"},
    "full softmax": {
        *("_CrossEntropy.backward", "vocab_parallel_cross_entropy", "target_logits"),
        *("VocabParallelEmbedding._lookup_on_owners", "VocabParallelEmbedding.forward"),
    },
}
# These keep what they have copied to the GPU, and so wait in a process's first step only.
WAITS_ONCE = {"_index_tensor", "index_tensor"}


def move_batches_even_to_a_cpu(patch):
    def move(self, device, non_blocking):
        return PipelinedBatch(self.batch.to(device, non_blocking))

    patch.setattr(PipelinedBatch, "to", move)


def wrap_batch_thread(patch, wrapper):
    """Have `wrapper(function, argument)` make each call on the thread that makes batches."""
    made_ahead = BatchLoader.made_ahead

    def wrapped(self, finish):
        self.make_batch = partial(wrapper, self.make_batch)
        return made_ahead(self, partial(wrapper, finish))

    patch.setattr(BatchLoader, "made_ahead", wrapped)


def on_batch_thread(function):
    list(BatchLoader(lambda step: function(), range(1)).made_ahead(lambda batch: batch))


def host_group():
    return groups.on_cpu(None)


def within_each_step(setattr, function):
    """Have `function` called with the ids of each step's batch, which are on the device."""
    step = DenseModel.training_step

    def planted(self, looked_up, batch):
        function(batch.ids)
        return step(self, looked_up, batch)

    setattr(DenseModel, "training_step", planted)


def before_each_move(setattr, function):
    """Have `function` called with each tensor of a batch that is about to go to the device."""
    move = Batch.to

    def watched(batch, device, non_blocking):
        batch.map_tensors(function)
        return move(batch, device, non_blocking)

    setattr(Batch, "to", watched)


def listed_targets(batch, window):
    """Return a window's targets, each after the position of its query. `batch` is `Prepared`'s."""
    bags = batch.bags[QUERY_POSITIONS], batch.bags[TARGETS]
    return zip(*(ids.split(lengths.tolist())[window].tolist() for ids, lengths in bags))


def events_of(users, times, columns):
    """Sort events in memory, of which each has a user, a time and a row of the columns."""
    (users, of_users), (times, of_times) = (
        np.unique(x, return_inverse=True) for x in (users, times)
    )
    keys = of_users * (len(times) + 1) + of_times
    order = np.argsort(keys, kind="stable")
    return Events(columns.take(order), users, times, keys[order])


def show_ties(patch):
    """Plant a leak: rows see the earlier rows of their own time, whatever the config says."""
    before_each = Events.before_each
    patch.setattr(
        Events, "before_each", lambda events, places, _: before_each(events, places, False)
    )
