"""The unsharded twin of one table. It holds only the rows that a step touches."""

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
from recpatch.verification.reference_lookup import PlainBags
from recpatch.verification.report import Comparator, magnitude

_NO_ROW = -1


class TableTwin:
    def __init__(
        self, sharded: Any, config: Any, frozen: bool, judge: Comparator, tolerance: float
    ) -> None:
        self.config, self._frozen, self._judge = config, frozen, judge
        self._collection = getattr(sharded, "_embedding_module", sharded)
        id_maps = getattr(sharded, "_managed_collision_collection", None)
        self._id_map = None if id_maps is None else id_maps._managed_collision_modules[config.name]
        self._hashes_ids = id_maps is not None and id_maps.need_preprocess
        self._placement = self._collection.module_sharding_plan[config.name]
        self._shards = local_shards(self._collection).get(config.name, [])
        self._placed = sharded_table_config(self._collection, config.name)
        options = self._placed.fused_params or {}
        self._rule = UpdateRule(options)
        types = {config.data_type.name, getattr(options.get("output_dtype"), "name", "FP32")}
        self.tolerance = tolerance if types == {"FP32"} else max(tolerance, 0.02)
        # The optimizer's state, for each id that has been looked up.
        self._seen = torch.empty(0, dtype=torch.int64)
        self._moments = self._rule.new_moments(torch.empty(0, config.embedding_dim))
        self.note = ""

    def look_up(self, features: dict[str, PlainBags]) -> dict[str, torch.Tensor]:
        """Collective, between the sharded forward and backward passes."""
        ids = {name: self._hashed(bags.ids) for name, bags in features.items()}
        self._ids = torch.cat(self._judge.from_all(torch.cat(list(ids.values())))).unique()
        self._rows = self._find_rows()
        self._before = self._read("weights").requires_grad_()
        vectors = self._before
        if self._id_map is not None and (self._rows == _NO_ROW).any():
            vectors = vectors + (self._rows == _NO_ROW)[:, None] * self._unknown_ids_vector()
        return {
            name: bags.pool(vectors[torch.searchsorted(self._ids, ids[name])], self.config)
            for name, bags in features.items()
        }

    def check_update(self) -> None:
        """Collective, after both backward passes."""
        before = self._before.detach()
        gradient = torch.zeros_like(before) if self._before.grad is None else self._before.grad
        dist.all_reduce(gradient, group=self._judge.group)
        gradient *= (self._rows != _NO_ROW)[:, None] / dist.get_world_size(self._judge.group)
        where = {"table": self.config.name, "feature": ", ".join(self.config.feature_names)}
        noise = self.tolerance * magnitude(gradient)
        is_fused = self._placement.compute_kernel != "dense"
        if self._frozen:
            self._judge.compare(
                self._read("weights") - before, 0 * before, 0, what="update", **where
            )
        elif not (is_fused or asks_for_optimizer(self._placed)):
            self._judge.compare(self._read("gradient"), gradient, noise, what="gradient", **where)
        elif not self._rule.is_known:
            self._judge.not_compared[f"the updates of {self.config.name!r}, for its optimizer"] = (
                None
            )
        else:
            step, allowed = self._expected_step(before, gradient, noise)
            moved = self._read("weights") - before
            self._judge.compare(moved, step, allowed, what="update", note=self._suspect(), **where)

    def _suspect(self) -> str:
        if self._placement.sharding_type == "data_parallel":
            return "A data-parallel table needs the opt-in patch data_parallel_optimizer."
        if self._placement.compute_kernel == "dense":
            return "The plan gives it the dense kernel, which ignores fused_params."
        if not get_gradient_division():
            return "Gradient division is off, so the step grows with the number of ranks."
        return ""

    def _expected_step(
        self, before: torch.Tensor, gradient: torch.Tensor, noise: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        seen = torch.cat([self._seen, self._ids]).unique()
        kept, now = torch.searchsorted(seen, self._seen), torch.searchsorted(seen, self._ids)
        moments = self._rule.new_moments(torch.empty(len(seen), before.shape[1]))
        for grown, old in zip(moments, self._moments, strict=True):
            grown[kept] = old

        def step_for(gradient: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
            touched = [moment[now] for moment in moments]
            direction = self._rule.direction(before, gradient, touched, self._judge.step)
            return -self._rule.learning_rate * direction, touched

        # Adagrad turns a gradient that is all rounding into a full step of either sign.
        slack = (step_for(gradient + noise)[0] - step_for(gradient - noise)[0]).abs()
        step, touched = step_for(gradient)
        for moment, part in zip(moments, touched, strict=True):
            moment[now] = part
        self._seen, self._moments = seen, moments
        resolution = 2**-22 if self.config.data_type.name == "FP32" else 2**-9
        return step, slack + self.tolerance * magnitude(step) + resolution * before.abs()

    def _hashed(self, ids: torch.Tensor) -> torch.Tensor:
        hash_ids = self._id_map._input_hash_func if self._id_map and self._hashes_ids else None
        return hash_ids(ids, self._id_map.input_size()) if self._id_map and hash_ids else ids

    def _find_rows(self) -> torch.Tensor:
        if self._id_map is None:
            outside = self._ids[(self._ids < 0) | (self._ids >= self.config.num_embeddings)]
            if len(outside):
                raise IndexError(
                    f"table {self.config.name!r}, of the features {self.config.feature_names}, has "
                    f"{self.config.num_embeddings} rows and got the id {int(outside[0])}"
                )
            return self._ids
        here = read_residents(self._id_map)
        known = torch.cat([self._seen, self._ids]).unique()
        rows = torch.full_like(known, _NO_ROW)
        wanted = torch.isin(here.ids.cpu(), known)
        rows[torch.searchsorted(known, here.ids.cpu()[wanted])] = here.rows.cpu()[wanted]
        dist.all_reduce(rows, dist.ReduceOp.MAX, self._judge.group)
        for moment in self._moments:  # An evicted id comes back afresh.
            moment[rows[torch.searchsorted(known, self._seen)] == _NO_ROW] = 0
        return rows[torch.searchsorted(known, self._ids)]

    def _unknown_ids_vector(self) -> torch.Tensor:
        if is_in_force("zch_unknown_ids"):
            return torch.zeros(1, self.config.embedding_dim)
        self.note = "Some ids own no row; see the opt-in patch zch_unknown_ids."
        return self._read("weights", torch.tensor([self.config.num_embeddings - 1]))

    def _read(self, what: str, rows: torch.Tensor | None = None) -> torch.Tensor:
        """Collective: some rows of the sharded table, or of its gradient, which is then cleared."""
        rows = self._rows if rows is None else rows
        found = torch.zeros(len(rows), self.config.embedding_dim)
        weight = table_modules(self._collection)[self.config.name].weight
        start = 0
        for shard in self._shards:
            shard.kernel.flush()
            source = shard.weights
            if what == "gradient":
                stop = start + len(source)
                source = 0 * source if weight.grad is None else weight.grad[start:stop]
                start = stop
            held = (rows >= shard.rows.start) & (rows < shard.rows.stop)
            local = (rows[held] - shard.rows.start).to(source.device)
            found[held, shard.columns] = source[local].detach().cpu().float()
        if what == "gradient" and weight.grad is not None:
            weight.grad.zero_()
        if self._placement.sharding_type != "data_parallel":
            dist.all_reduce(found, group=self._judge.group)
        return found
