"""Admission and eviction in plain Python, one id at a time, as docs/sharding.md states them."""

from collections import Counter

BUCKET_ROWS = 32


def _hash(raw_id):
    bits = raw_id % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits >> 2


class OracleTable:
    def __init__(self, rows, eviction="lfu", evict_every=1, admit_after=1):
        self.capacity = rows - 1
        self.eviction, self.evict_every, self.admit_after = eviction, evict_every, admit_after
        self.owners = []  # By row.
        self.scores = {}
        self.evictions = 0
        self._step = 0
        self._counts, self._last_steps = Counter(), {}

    def step(self, ids):
        """Take all ranks' ids of a training step, and return those that got a row."""
        self._step += 1
        self._counts.update(ids)
        self._last_steps.update(dict.fromkeys(ids, self._step))
        if self._step % self.evict_every:
            return []
        counts, self._counts = self._counts, Counter()
        new = {}
        for raw_id, count in counts.items():
            if count < self.admit_after:
                continue
            score = self.scores.get(raw_id, 0) + count
            if self.eviction == "lru":
                score = self._last_steps[raw_id]
            (self.scores if raw_id in self.scores else new)[raw_id] = score
        hottest_first = sorted(new, key=lambda raw_id: (-new[raw_id], raw_id))
        return [raw_id for raw_id in hottest_first if self._admit(raw_id, new[raw_id])]

    def _admit(self, raw_id, score):
        if len(self.owners) < self.capacity:
            self.owners.append(raw_id)
        else:
            buckets = -(-self.capacity // BUCKET_ROWS)
            rivals = self.owners[_hash(raw_id) % buckets :: buckets]
            coldest = min(rivals, key=lambda rival: (self.scores[rival], -rival))
            if self.scores[coldest] >= score:
                return False
            self.owners[self.owners.index(coldest)] = raw_id
            del self.scores[coldest]
            self.evictions += 1
        self.scores[raw_id] = score
        return True
