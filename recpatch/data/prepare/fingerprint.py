"""A checksum of the parsed rows, whatever their files' names and times."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from recpatch.data.rows import Rows


class Fingerprint:
    """Saved runs hold one, so what goes into it is part of their format."""

    def __init__(self) -> None:
        # One for each array, so that it does not matter where the slices end.
        self._digests: dict[str, xxh3_64] = defaultdict(xxh3_64)

    def passing(self, set_name: str, slices: Iterable[Rows]) -> Iterator[Rows]:
        for rows in slices:
            arrays: dict[str, np.ndarray | None] = dict(rows.matrices)
            for name, bags in rows.bags.items():
                parts = {"lengths": bags.lengths, "values": bags.values, "weights": bags.weights}
                arrays |= {f"{part}/{name}": values for part, values in parts.items()}
            for name, values in arrays.items():
                if values is not None and values.size:
                    self._digests[f"{set_name}/{name}"].update(np.ascontiguousarray(values).data)
            yield rows

    def __str__(self) -> str:
        parts = sorted(f"{name}={digest.hexdigest()}" for name, digest in self._digests.items())
        return xxh3_64_hexdigest("\n".join(parts).encode())
