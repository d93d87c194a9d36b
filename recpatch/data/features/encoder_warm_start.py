"""Carry what an older run fitted into a new one, so that its weights keep their meaning."""

from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64

from recpatch.config.schema.root import Config
from recpatch.data.features.encoder import Encoder


@dataclass(frozen=True)
class EncoderWarmStart:
    # Tells caches of different ancestors apart.
    key: str
    encoder: Encoder

    @classmethod
    def of(cls, encoder: Encoder) -> "EncoderWarmStart":
        digest = xxh3_64(encoder.config.model_dump_json(include={"features"}).encode())
        for name, values in sorted(encoder.fitted.items()):
            digest.update(name.encode() + values.tobytes())
        return cls(digest.hexdigest(), encoder)

    def apply(self, heir: Encoder) -> None:
        """Vocabularies grow, and buckets and the scaling of numbers stay as they were."""
        old, new = self.encoder.config, heir.config
        for key in set(self.encoder.fitted) & set(heir.fitted):
            kind, _, name = key.partition("/")
            if kind == "vocabulary":
                heir.fitted[key] = np.union1d(self.encoder.fitted[key], heir.fitted[key])
            elif kind == "buckets" and self.encoder.table_rows(name) == heir.table_rows(name):
                heir.fitted[key] = self.encoder.fitted[key]
        for name in set(old.number_features) & set(new.number_features):
            before, now = _columns(old, name), _columns(new, name)
            for key in ("mean/numbers", "std/numbers") if len(before) == len(now) else ():
                heir.fitted[key][now] = self.encoder.fitted[key][before]


def _columns(config: Config, name: str) -> list[int]:
    return [index for index, owner in enumerate(config.number_columns) if owner == name]
