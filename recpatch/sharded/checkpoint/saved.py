"""Read a checkpoint, which is in the form of torch.distributed.checkpoint (DCP).

DCP's index is a pickle, and is read without running what it names.
"""

import copy
import io
import json
import pickle
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

import torch

from recpatch.errors import UserError
from recpatch.sharded.checkpoint import folder as files
from recpatch.sharded.checkpoint.storage import Folder, Location
from recpatch.sharded.checkpoint.tensors import Box, TensorReader

_DCP = "torch.distributed.checkpoint"
# What an index may name beside dtypes and `torch.Size`. None of it is imported or called.
_RECORDS = {
    f"{_DCP}.filesystem._StorageInfo",
    f"{_DCP}.metadata.BytesStorageMetadata",
    f"{_DCP}.metadata.ChunkStorageMetadata",
    f"{_DCP}.metadata.Metadata",
    f"{_DCP}.metadata.MetadataIndex",
    f"{_DCP}.metadata.StorageMeta",
    f"{_DCP}.metadata.TensorProperties",
    f"{_DCP}.metadata.TensorStorageMetadata",
    f"{_DCP}.metadata._MEM_FORMAT_ENCODING",
    "torch.serialization._get_layout",
    # Python 3.11.2, which Debian 12 has, pickles a member of an enum by its name.
    "builtins.getattr",
    # The folder that it was saved to, as Python 3.13 and the others name it.
    "pathlib._local.PosixPath",
    "pathlib.PosixPath",
}


class Span(NamedTuple):
    """Where a value that `torch.save` has encoded lies in a checkpoint's files."""

    file: str
    start: int
    length: int


class StoredTensor(NamedTuple):
    """`attributes` are those of its entry in the index, to which a patch may have added."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: dict[Box, Span]
    attributes: Mapping[str, Any] = {}


def parse_index(contents: bytes, label: str) -> dict[str, StoredTensor | Span]:
    """Return each stored tensor by key, and the span of each value that is not a tensor.

    Raises:
        UserError: If `contents` is not an index. `label` names the file in the message.
    """
    try:
        return _entries(_IndexUnpickler(io.BytesIO(contents)).load())
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"{label} is not the index of a checkpoint: {error}") from None


def _entries(index: Any) -> dict[str, StoredTensor | Span]:
    spans = {}
    for place, stored in index.state["storage_data"].items():
        name = stored.state["relative_path"]
        if "/" in name:
            raise ValueError(f"it names {name!r}, which is not in its folder")
        span = Span(name, int(stored.state["offset"]), int(stored.state["length"]))
        spans[place.state["fqn"], tuple(place.state.get("offset") or ())] = span

    entries: dict[str, StoredTensor | Span] = {}
    for key, entry in index.state["state_dict_metadata"].items():
        if not entry.state:
            entries[key] = spans[key, ()]
            continue
        chunks = (chunk.state for chunk in entry.state["chunks"])
        boxes = [Box(tuple(chunk["offsets"]), tuple(chunk["sizes"])) for chunk in chunks]
        dtype, *_ = entry.state["properties"].state
        blocks = {box: spans[key, box.offsets] for box in boxes}
        entries[key] = StoredTensor(tuple(entry.state["size"]), dtype, blocks, entry.state)
    return entries


class _IndexUnpickler(pickle.Unpickler):
    """Builds only sizes, dtypes and inert records, so it is the same under any Python and torch."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        if f"{module}.{name}" not in _RECORDS:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not allowed")

        class Record:  # A new class each time, since a pickle can set a class's attributes.
            state: Any = None

            def __init__(self, *arguments: Any) -> None:
                pass

            def __setstate__(self, state: Any) -> None:
                self.state = state

        return Record


def key_of_rank(rank: int, key: str) -> str:
    """Return the key of a rank's own copy of a tensor, which differs from the first rank's."""
    return f"rank{rank}/{key}"


def common_key(key: str) -> str:
    """Undo `key_of_rank`."""
    return re.sub(r"^rank\d+/", "", key)


class SavedCheckpoint(TensorReader):
    """Reads a checkpoint whose checksums have been verified. Each rank reads independently.

    Where the ranks saved different values, it gives the first rank's.
    """

    # Whether its keys may have wrappers' names, and a nested sharded model's path twice.
    has_stock_keys = False

    def __init__(self, location: Location) -> None:
        self.folder = Folder(location)
        self._manifest = self._read_manifest()
        self.format_version = self._manifest.version
        index = self._manifest.path(files.INDEX_FILE)
        self._index = parse_index(self.folder.read(index), self.folder.label(index))
        self.metadata = self._read_state()
        self._offer({key: entry for key, entry in self._index.items() if common_key(key) == key})

    def __fspath__(self) -> str:
        """Let an open checkpoint stand for its path, as in `load_checkpoint`."""
        return str(self.folder)

    @property
    def rank_count(self) -> int:
        """The number of ranks whose own state it holds."""
        return len(self.metadata.get("ranks", [{}]))

    def of_rank(self, rank: int) -> Self:
        """Return a reader of the values that `rank` saved."""
        reader = copy.copy(self)
        own_sections = self.metadata["ranks"][rank] if rank else {}
        reader.metadata = self.metadata | {
            section: self.metadata[section] | entries for section, entries in own_sections.items()
        }
        own = {key: self._index.get(key_of_rank(rank, key)) for key in self._tensors}
        reader._offer({key: own[key] or tensor for key, tensor in self._tensors.items()})
        return reader

    def differs_by_rank(self, key: str) -> bool:
        """Return whether the ranks saved different values for an entry of the state dict."""
        return any(
            key_of_rank(rank, f"model.{key}") in self._index or key in sections.get("others", ())
            for rank, sections in enumerate(self.metadata.get("ranks", ()))
        )

    def for_model(self, keys: Collection[str], unlisted: tuple[str, ...]) -> Self:
        """Return a reader for a model with these `keys`, and others that start with `unlisted`."""
        return self

    def writers(self, key: str) -> dict[tuple[int, ...], int]:
        """Return the rank that wrote each of a tensor's blocks, by the block's offsets."""
        blocks = self._tensors[key].blocks.items()
        ranks = {box.offsets: re.match(r"__(\d+)_", span.file) for box, span in blocks}
        return {offsets: int(rank[1]) for offsets, rank in ranks.items() if rank}

    def boxes(self, key: str) -> list[Box]:
        return list(self._tensors[key].blocks)

    def read_block(self, key: str, box: Box) -> torch.Tensor:
        return self._decode(key, self._tensors[key].blocks[box]).detach().reshape(box.sizes)

    def _read_manifest(self) -> files.Manifest:
        return files.read_manifest(self.folder)

    def _read_state(self) -> dict[str, Any]:
        return json.loads(self.folder.read(self._manifest.path(files.STATE_FILE)))

    def _offer(self, entries: dict[str, Any]) -> None:
        self._tensors = {key: e for key, e in entries.items() if isinstance(e, StoredTensor)}
        self.shapes = {key: tensor.shape for key, tensor in self._tensors.items()}
        self.dtypes = {key: tensor.dtype for key, tensor in self._tensors.items()}

    def _decode(self, key: str, span: Span) -> Any:
        path = self._manifest.path(span.file)
        encoded = io.BytesIO(self.folder.read_range(path, span.start, span.length))
        try:
            return torch.load(encoded, "cpu", weights_only=True)
        except Exception:  # A damaged pickle can raise anything.
            raise UserError(f"{self.folder.label(path)} holds no plain value for {key}") from None
