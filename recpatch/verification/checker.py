"""Hook into a model's sharded collections, and compare each step with their reference tables."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.types import LazyNoWait, ShardedModule
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recpatch.model_parallel.zch.collection import ZchCollection
from recpatch.patches.internal.kernels import as_jagged
from recpatch.patches.internal.tables import frozen_names, table_configs
from recpatch.verification.quantized import Lookup, check_quantized
from recpatch.verification.reference_lookup import ReferenceBags
from recpatch.verification.reference_table import ReferenceTable
from recpatch.verification.report import Comparator, magnitude

_COLLECTIONS = (
    EmbeddingBagCollection | EmbeddingCollection | BaseManagedCollisionEmbeddingCollection
)


class TableChecker:
    """Compares the outputs and the updates of a model's tables with plain PyTorch.

    Create it before sharding, which replaces the collections that it reads. Call `watch` after
    sharding, and `check_updates` after each backward pass. With `keep_lookups`, call
    `check_quantized` after the last step.

    Attributes:
        outputs: This step's outputs that take a gradient, as pairs of sharded and reference.
    """

    def __init__(
        self,
        unsharded: nn.Module,
        comparator: Comparator,
        tolerance: float,
        keep_lookups: bool = False,
    ) -> None:
        self._comparator = comparator
        self._keep_lookups = keep_lookups
        self._lookups: dict[str, list[Lookup]] = {}
        self._tolerance = tolerance
        # A collection is known by its path in the model. Of a ZCH one, only the tables are kept.
        self._unsharded = {
            path: getattr(module, "_embedding_module", module)
            for path, module in unsharded.named_modules()
            if _is_supported(module)
        }
        self._references: dict[str, list[ReferenceTable]] = {}
        self._ever_called: set[str] = set()
        self._called_this_step: list[str] = []
        self.outputs: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def tables(self) -> list[str]:
        """The names of the tables that have been compared."""
        return [
            reference.config.name
            for path, references in self._references.items()
            if path in self._ever_called
            for reference in references
        ]

    def watch(self, module: nn.Module, path: str = "") -> None:
        """Compare each sharded collection's output from now on. `module` is the sharded model."""
        if not isinstance(module, ShardedModule):
            for name, child in module.named_children():
                self.watch(child, f"{path}.{name}" if path else name)
            if isinstance(module, ZchCollection):
                inner_path = f"{path}._embedding_module".lstrip(".")
                module.register_forward_hook(partial(self._reset_new_rows, inner_path))
            return
        if path not in self._unsharded:
            self._comparator.skip(f"{path}, since verify cannot follow a {type(module).__name__}")
            return
        frozen = frozen_names(self._unsharded[path])
        self._references[path] = [
            ReferenceTable(module, config, config.name in frozen, self._comparator, self._tolerance)
            for config in table_configs(self._unsharded[path])
        ]
        module.register_forward_hook(partial(self._forward_hook, path), with_kwargs=True)

    def check_updates(self) -> None:
        """Compare what the backward pass did to each table. Every rank must call this."""
        for sharded, expected in self.outputs:
            if sharded.grad is not None:
                expected.backward(sharded.grad.cpu().float(), retain_graph=True)
        for path in self._called_this_step:
            for reference in self._references[path]:
                reference.check_update()
        self.outputs = []
        self._called_this_step = []
        self._comparator.settle()

    def check_quantized(self) -> None:
        """Compare all steps' outputs with those of quantized tables. Every rank must call this."""
        for path, lookups in self._lookups.items():
            collection = self._unsharded[path]
            is_variable = any(lookup.features.variable_stride_per_key() for lookup in lookups)
            if any(self._comparator.from_all(is_variable)):
                self._comparator.skip(f"{path} quantized, since it gets variable batches")
            elif any(config.embedding_dim % 4 for config in table_configs(collection)):
                self._comparator.skip(f"{path} quantized, since int8 needs a multiple of 4 columns")
            else:
                check_quantized(collection, lookups, self._comparator, self._tolerance)
        self._comparator.settle()

    def _forward_hook(self, path: str, module: Any, args: Any, kwargs: Any, result: Any) -> Any:
        if path in self._called_this_step:
            raise ValueError(f"verify cannot follow {path}, which is called twice in one step")
        self._called_this_step.append(path)
        self._ever_called.add(path)

        features = as_jagged(args[0] if args else kwargs["features"])
        # A ZCH collection returns its remapped ids after the embeddings.
        is_tuple = isinstance(result, tuple)
        awaitable = result[0] if is_tuple else result
        embeddings = awaitable.wait()
        expected = self._compare_outputs(path, features, embeddings)
        self._comparator.settle()
        self._retain_gradients(embeddings, expected)
        if self._keep_lookups:
            self._keep_lookup(path, features)

        # Waiting a second time would make new tensors, whose gradients are not retained.
        if is_tuple:
            return (LazyNoWait(embeddings), *result[1:])
        return LazyNoWait(embeddings)

    def _reset_new_rows(self, path: str, module: ZchCollection, args: Any, result: Any) -> None:
        for reference in self._references[path]:
            reference.reset_optimizer_state(module._new_rows_of(reference.config.name))

    def _compare_outputs(
        self, path: str, features: Any, embeddings: Any
    ) -> dict[str, torch.Tensor]:
        """Compare each output key with the reference's lookup, and return those lookups by key."""
        references = self._references[path]
        is_weighted = getattr(self._unsharded[path], "_is_weighted", False)
        tables_per_feature = Counter(
            feature for reference in references for feature in reference.config.feature_names
        )
        expected_by_key = {}
        for reference in references:
            table = reference.config.name
            bags = {
                feature: ReferenceBags.from_batch(features, feature, is_weighted)
                for feature in reference.config.feature_names
            }
            for feature, expected in reference.look_up(bags).items():
                key = f"{feature}@{table}" if tables_per_feature[feature] > 1 else feature
                expected_by_key[key] = expected
                # A sequence collection returns a dict of jagged tensors, and bags a KeyedTensor.
                is_sequence = isinstance(embeddings, dict)
                self._comparator.compare(
                    embeddings[key].values() if is_sequence else embeddings[key],
                    expected,
                    allowed=reference.tolerance * magnitude(expected),
                    what="output",
                    table=table,
                    feature=feature,
                    note=reference.output_note,
                )
        return expected_by_key

    def _keep_lookup(self, path: str, features: Any) -> None:
        vectors = {
            (reference.config.name, feature): id_vectors.detach()
            for reference in self._references[path]
            for feature, id_vectors in reference.id_vectors.items()
        }
        lookup = Lookup(self._comparator.step, features.to(torch.device("cpu")), vectors)
        self._lookups.setdefault(path, []).append(lookup)

    def _retain_gradients(self, embeddings: Any, expected_by_key: dict[str, torch.Tensor]) -> None:
        """Keep the gradients of the sharded outputs, to send them into the reference tables too."""
        if isinstance(embeddings, dict):
            pairs = [(embeddings[key].values(), value) for key, value in expected_by_key.items()]
        else:
            keys = embeddings.keys()
            concatenated = torch.cat([expected_by_key[key] for key in keys], dim=1)
            pairs = [(embeddings.values(), concatenated)]
        for sharded, expected in pairs:
            if sharded.requires_grad:
                sharded.retain_grad()
                self.outputs.append((sharded, expected))


def _is_supported(module: Any) -> bool:
    """Return whether `module` is a collection that a reference table can imitate."""
    if not isinstance(module, _COLLECTIONS):
        return False
    id_maps = getattr(module, "_managed_collision_collection", None)
    if id_maps is None:
        return True
    modules = id_maps._managed_collision_modules.values()
    return all(isinstance(id_map, MCHManagedCollisionModule) for id_map in modules)
