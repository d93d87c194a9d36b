"""An unsharded reference for one table, which holds only the rows that a step looks up."""

from typing import Any

import torch
import torch.distributed as dist
from torchrec.distributed.comm_ops import get_gradient_division

from recpatch.patches.internal import is_in_force
from recpatch.patches.internal.kernels import UpdateRule, asks_for_optimizer
from recpatch.patches.internal.tables import (
    local_shards,
    read_residents,
    sharded_table_config,
    table_modules,
)
from recpatch.verification.reference_lookup import ReferenceBags
from recpatch.verification.report import Comparator, magnitude

# The row of an id that a ZCH table has not admitted.
_NO_ROW = -1
_LOW_PRECISION_TOLERANCE = 0.02
# How far storing an updated weight may round it, relative to its value.
_FP32_ROUNDING = 2**-22
_FP16_ROUNDING = 2**-9


class ReferenceTable:
    """Repeats a sharded table's lookup and update in plain PyTorch.

    In each step it copies the rows that any rank looks up from the sharded table, so errors do not
    add up over the steps. It keeps its own optimizer state.

    Attributes:
        config: The unsharded table's config.
        tolerance: The difference allowed, relative to the largest value compared.
        output_note: A likely cause, should the table's output differ.
        id_vectors: The vector of each id in the last lookup, by feature.
    """

    def __init__(
        self, sharded: Any, config: Any, is_frozen: bool, comparator: Comparator, tolerance: float
    ) -> None:
        self.config = config
        self.output_note = ""
        self.id_vectors: dict[str, torch.Tensor] = {}
        self._is_frozen = is_frozen
        self._comparator = comparator

        self._id_map: Any = None
        self._hash_ids: Any = None
        id_maps = getattr(sharded, "_managed_collision_collection", None)
        if id_maps is not None:
            self._id_map = id_maps._managed_collision_modules[config.name]
            if id_maps.need_preprocess:
                self._hash_ids = self._id_map._input_hash_func

        self._collection = getattr(sharded, "_embedding_module", sharded)
        self._placement = self._collection.module_sharding_plan[config.name]
        self._shards = local_shards(self._collection).get(config.name, [])
        self._sharded_config = sharded_table_config(self._collection, config.name)

        fused_params = self._sharded_config.fused_params or {}
        output_type = getattr(fused_params.get("output_dtype"), "name", "FP32")
        is_fp32 = config.data_type.name == "FP32" and output_type == "FP32"
        self.tolerance = tolerance if is_fp32 else max(tolerance, _LOW_PRECISION_TOLERANCE)

        self._rule = UpdateRule(fused_params)
        # The optimizer state has one row for each id seen so far, in the order of the ids.
        self._seen_ids = torch.empty(0, dtype=torch.int64)
        self._moments = self._rule.new_moments(torch.empty(0, config.embedding_dim))

    def look_up(self, features: dict[str, ReferenceBags]) -> dict[str, torch.Tensor]:
        """Return each feature's expected output.

        Every rank must call this, between the sharded forward and backward passes.
        """
        ids = {name: self._preprocess(bags.ids) for name, bags in features.items()}
        ids_per_rank = self._comparator.from_all(torch.cat(list(ids.values())))
        # This step's distinct ids on all ranks, the row of each, and its weights before the update.
        self._ids = torch.cat(ids_per_rank).unique()
        self._rows = self._checked_ids() if self._id_map is None else self._find_zch_rows()
        self._weights = self._gather_weights(self._rows).requires_grad_()

        vectors = self._weights
        has_no_row = self._rows == _NO_ROW
        if self._id_map is not None and has_no_row.any():
            vectors = vectors + torch.where(has_no_row[:, None], self._unknown_id_vector(), 0)
        self.id_vectors = {name: vectors[torch.searchsorted(self._ids, ids[name])] for name in ids}
        return {
            name: bags.pool(self.id_vectors[name], self.config) for name, bags in features.items()
        }

    def reset_optimizer_state(self, rows: torch.Tensor) -> None:
        """Start these rows afresh, since a `ZchCollection` has given them to new ids."""
        is_new = torch.isin(self._seen_ids, rows.cpu())
        for moment in self._moments:
            moment[is_new] = 0

    def check_update(self) -> None:
        """Compare the table's update, or its gradient if the dense optimizer updates it.

        Every rank must call this, after the sharded and the reference backward passes.
        """
        before = self._weights.detach()
        gradient = self._average_gradient()
        gradient_error = self.tolerance * magnitude(gradient)
        is_fused = self._placement.compute_kernel != "dense"
        expects_update = is_fused or asks_for_optimizer(self._sharded_config)

        if self._is_frozen:
            update = self._gather_weights(self._rows) - before
            self._compare("update", update, torch.zeros_like(before), allowed=0)
        elif not expects_update:
            self._compare("gradient", self._take_sharded_gradient(), gradient, gradient_error)
        elif not self._rule.is_supported:
            self._comparator.skip(
                f"the updates of {self.config.name!r}, since verify does not know its optimizer"
            )
        else:
            expected, allowed = self._expected_update(before, gradient, gradient_error)
            update = self._gather_weights(self._rows) - before
            self._compare("update", update, expected, allowed, self._update_note())

    def _compare(
        self,
        what: str,
        sharded: torch.Tensor,
        expected: torch.Tensor,
        allowed: torch.Tensor | float,
        note: str = "",
    ) -> None:
        table = self.config.name
        features = ", ".join(self.config.feature_names)
        self._comparator.compare(
            sharded, expected, allowed, what=what, table=table, feature=features, note=note
        )

    def _average_gradient(self) -> torch.Tensor:
        """Average the reference's gradient over the ranks. An id without a row gets none."""
        gradient = self._weights.grad
        if gradient is None:
            gradient = torch.zeros_like(self._weights)
        group = self._comparator.group
        dist.all_reduce(gradient, group=group)
        scale = torch.where(self._rows == _NO_ROW, 0, 1 / dist.get_world_size(group))
        return gradient * scale[:, None]

    def _update_note(self) -> str:
        """Return a likely cause, should the table's update differ."""
        if self._placement.sharding_type == "data_parallel":
            return "A data-parallel table needs the opt-in patch data_parallel_optimizer."
        if self._placement.compute_kernel == "dense":
            return "The plan gives it the dense kernel, which ignores fused_params."
        if not get_gradient_division():
            return "Gradient division is off, so the step grows with the number of ranks."
        return ""

    def _expected_update(
        self, weights: torch.Tensor, gradient: torch.Tensor, gradient_error: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Step the reference's optimizer, and return the update and each value's allowed error."""
        self._extend_optimizer_state()
        state_rows = torch.searchsorted(self._seen_ids, self._ids)

        def try_step(gradient: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
            moments = [moment[state_rows] for moment in self._moments]  # Indexing copies them.
            direction = self._rule.direction(weights, gradient, moments, self._comparator.step)
            return -self._rule.learning_rate * direction, moments

        # Adagrad turns a gradient that is only rounding error into a full step of either sign.
        # So allow for all updates that a gradient within its error could give.
        upper_update, _ = try_step(gradient + gradient_error)
        lower_update, _ = try_step(gradient - gradient_error)
        update, new_moments = try_step(gradient)
        for moment, new_moment in zip(self._moments, new_moments, strict=True):
            moment[state_rows] = new_moment

        rounding = _FP32_ROUNDING if self.config.data_type.name == "FP32" else _FP16_ROUNDING
        allowed = (
            (upper_update - lower_update).abs()
            + self.tolerance * magnitude(update)
            + rounding * weights.abs()
        )
        return update, allowed

    def _extend_optimizer_state(self) -> None:
        """Add a row of zeros for each of this step's ids that is new."""
        seen_ids = torch.cat([self._seen_ids, self._ids]).unique()
        old_rows = torch.searchsorted(seen_ids, self._seen_ids)
        moments = self._rule.new_moments(torch.empty(len(seen_ids), self.config.embedding_dim))
        for moment, old_moment in zip(moments, self._moments, strict=True):
            moment[old_rows] = old_moment
        self._seen_ids = seen_ids
        self._moments = moments

    def _preprocess(self, ids: torch.Tensor) -> torch.Tensor:
        if self._hash_ids is None:
            return ids
        return self._hash_ids(ids, self._id_map.input_size())

    def _checked_ids(self) -> torch.Tensor:
        """Return this step's ids, which are the rows of a table without an id map."""
        out_of_range = self._ids[(self._ids < 0) | (self._ids >= self.config.num_embeddings)]
        if len(out_of_range):
            raise IndexError(
                f"table {self.config.name!r}, of the features {self.config.feature_names}, has "
                f"{self.config.num_embeddings} rows and got the id {int(out_of_range[0])}"
            )
        return self._ids

    def _find_zch_rows(self) -> torch.Tensor:
        """Ask all ranks for the rows of this step's ids, and zero the state of evicted ids."""
        residents = read_residents(self._id_map)
        resident_ids = residents.ids.cpu()
        ids = torch.cat([self._seen_ids, self._ids]).unique()
        rows = torch.full_like(ids, _NO_ROW)
        is_needed = torch.isin(resident_ids, ids)
        rows[torch.searchsorted(ids, resident_ids[is_needed])] = residents.rows.cpu()[is_needed]
        dist.all_reduce(rows, dist.ReduceOp.MAX, self._comparator.group)

        is_evicted = rows[torch.searchsorted(ids, self._seen_ids)] == _NO_ROW
        for moment in self._moments:
            moment[is_evicted] = 0
        return rows[torch.searchsorted(ids, self._ids)]

    def _unknown_id_vector(self) -> torch.Tensor:
        if is_in_force("zch_unknown_ids"):
            return torch.zeros(1, self.config.embedding_dim)
        self.output_note = "Some ids own no row; see the opt-in patch zch_unknown_ids."
        # An unsharded ZCH table gives them its last row.
        return self._gather_weights(torch.tensor([self.config.num_embeddings - 1]))

    def _gather_weights(self, rows: torch.Tensor) -> torch.Tensor:
        self._flush_caches()
        return self._gather_rows(rows, [shard.weights for shard in self._shards])

    def _take_sharded_gradient(self) -> torch.Tensor:
        """Gather this step's rows of the sharded table's gradient, and zero that gradient."""
        self._flush_caches()
        gradient = table_modules(self._collection)[self.config.name].weight.grad
        per_shard = []
        start = 0  # The gradient holds this rank's shards one below the other.
        for shard in self._shards:
            stop = start + len(shard.weights)
            if gradient is None:
                per_shard.append(torch.zeros_like(shard.weights))
            else:
                per_shard.append(gradient[start:stop])
            start = stop
        gathered = self._gather_rows(self._rows, per_shard)
        if gradient is not None:
            gradient.zero_()
        return gathered

    def _flush_caches(self) -> None:
        for shard in self._shards:
            shard.kernel.flush()

    def _gather_rows(self, rows: torch.Tensor, per_shard: list[torch.Tensor]) -> torch.Tensor:
        """Collect `rows` from all ranks' shards. `_NO_ROW` gives zeros. Every rank must call this.

        `per_shard` holds the weights, or the gradient, of each of this rank's shards.
        """
        gathered = torch.zeros(len(rows), self.config.embedding_dim)
        for shard, values in zip(self._shards, per_shard, strict=True):
            is_local = (rows >= shard.rows.start) & (rows < shard.rows.stop)
            local_rows = (rows[is_local] - shard.rows.start).to(values.device)
            gathered[is_local, shard.columns] = values[local_rows].detach().cpu().float()
        if self._placement.sharding_type != "data_parallel":
            dist.all_reduce(gathered, group=self._comparator.group)
        return gathered
