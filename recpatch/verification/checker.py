"""Watch a sharded model's collections, and compare each step with their unsharded twins."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.types import LazyNoWait, ShardedModule
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recpatch.patches.internal.kernels import as_jagged
from recpatch.patches.internal.tables import frozen_names, table_configs
from recpatch.verification.reference_lookup import PlainBags
from recpatch.verification.reference_table import TableTwin
from recpatch.verification.report import Comparator, magnitude

_COLLECTIONS = (
    EmbeddingBagCollection | EmbeddingCollection | BaseManagedCollisionEmbeddingCollection
)


class TableChecker:
    def __init__(self, unsharded: nn.Module, judge: Comparator, tolerance: float) -> None:
        """What the module asks for is noted now, since sharding replaces its collections."""
        self._judge, self._tolerance = judge, tolerance
        self._asked = {
            path: getattr(module, "_embedding_module", module)
            for path, module in unsharded.named_modules()
            if isinstance(module, _COLLECTIONS) and _has_plain_id_maps(module)
        }
        self._twins: dict[str, list[TableTwin]] = {}
        self._unused: set[str] = set()
        # The sharded and the plain tensor of each output of this step.
        self.outputs: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._called: list[str] = []

    @property
    def tables(self) -> list[str]:
        used = (twins for path, twins in self._twins.items() if path not in self._unused)
        return [twin.config.name for twins in used for twin in twins]

    def watch(self, module: nn.Module, path: str = "") -> None:
        """`module` is the one that was given above, sharded."""
        if not isinstance(module, ShardedModule):
            for name, child in module.named_children():
                self.watch(child, f"{path}.{name}" if path else name)
        elif path not in self._asked:
            self._judge.not_compared[
                f"{path}, since verify cannot follow a {type(module).__name__}"
            ] = None
        else:
            frozen = frozen_names(self._asked[path])
            self._twins[path] = [
                TableTwin(module, config, config.name in frozen, self._judge, self._tolerance)
                for config in table_configs(self._asked[path])
            ]
            self._unused.add(path)
            module.register_forward_hook(partial(self._check_outputs, path), with_kwargs=True)

    def check_updates(self) -> None:
        """Collective, after the sharded backward pass."""
        for sharded, plain in self.outputs:
            if sharded.grad is not None:
                plain.backward(sharded.grad.cpu().float(), retain_graph=True)
        for twin in (twin for path in self._called for twin in self._twins[path]):
            twin.check_update()
        self.outputs, self._called = [], []
        self._judge.settle()

    def _check_outputs(self, path: str, module: Any, args: Any, kwargs: Any, result: Any) -> Any:
        if path in self._called:
            raise ValueError(f"verify cannot follow {path}, which is called twice in one step")
        self._called.append(path)
        self._unused.discard(path)
        features = as_jagged(args[0] if args else kwargs["features"])
        pending, *others = result if isinstance(result, tuple) else (result,)
        found = pending.wait()
        weighted = getattr(self._asked[path], "_is_weighted", False)
        uses = Counter(name for twin in self._twins[path] for name in twin.config.feature_names)
        plain: dict[str, torch.Tensor] = {}
        for twin in self._twins[path]:
            bags = {n: PlainBags.of(features, n, weighted) for n in twin.config.feature_names}
            for name, expected in twin.look_up(bags).items():
                key = f"{name}@{twin.config.name}" if uses[name] > 1 else name
                plain[key] = expected
                sharded = found[key].values() if isinstance(found, dict) else found[key]
                where = {"table": twin.config.name, "feature": name, "note": twin.note}
                allowed = twin.tolerance * magnitude(expected)
                self._judge.compare(sharded, expected, allowed, what="output", **where)
        self._judge.settle()
        self._keep_gradients(found, plain)
        return (LazyNoWait(found), *others) if isinstance(result, tuple) else LazyNoWait(found)

    def _keep_gradients(self, found: Any, plain: dict[str, torch.Tensor]) -> None:
        if isinstance(found, dict):
            pairs = [(found[key].values(), expected) for key, expected in plain.items()]
        else:
            keys = found.keys()
            pairs = [(found.values(), torch.cat([plain[key] for key in keys], dim=1))]
        for sharded, expected in pairs:
            if sharded.requires_grad:
                sharded.retain_grad()
                self.outputs.append((sharded, expected))


def _has_plain_id_maps(module: Any) -> bool:
    id_maps = getattr(module, "_managed_collision_collection", None)
    kinds = () if id_maps is None else id_maps._managed_collision_modules.values()
    return all(isinstance(id_map, MCHManagedCollisionModule) for id_map in kinds)
