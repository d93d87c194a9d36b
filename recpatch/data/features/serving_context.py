"""What a model needs of its training data to score new rows: users' histories and the items."""

from dataclasses import dataclass

import numpy as np

from recpatch.data.columns.ids import MISSING
from recpatch.data.rows import Bags, Rows

FILE = "context.safetensors"


@dataclass(frozen=True)
class Histories:
    # Both distinct, and in order.
    users: np.ndarray
    times: np.ndarray
    # In order, for each event: its user's place, times one more than there are times, plus its own.
    events: np.ndarray
    timelines: dict[str, np.ndarray]

    @classmethod
    def of(
        cls, users: np.ndarray, times: np.ndarray, timelines: dict[str, np.ndarray]
    ) -> "Histories":
        users, user_places = np.unique(users, return_inverse=True)
        times, time_places = np.unique(times, return_inverse=True)
        events = user_places * (len(times) + 1) + time_places
        order = np.argsort(events, kind="stable")
        return cls(users, times, events[order], {n: ids[order] for n, ids in timelines.items()})

    def spans(self, users: np.ndarray, times: np.ndarray) -> np.ndarray:
        """[rows, 2]: each user's events before that time, or all of them where it is NaN."""
        places = np.searchsorted(self.users, users).clip(max=len(self.users) - 1)
        first = places * (len(self.times) + 1)
        limits = np.stack([first, first + np.searchsorted(self.times, times)], axis=1)
        is_known = (self.users[places] == users) & (users != MISSING)
        return np.searchsorted(self.events, limits) * is_known[:, None]


@dataclass(frozen=True)
class Context:
    histories: Histories | None
    catalogue: Rows | None

    def arrays(self) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        if self.histories:
            found |= {
                f"history/{n}": getattr(self.histories, n) for n in ("users", "times", "events")
            }
            found |= {f"timeline/{name}": ids for name, ids in self.histories.timelines.items()}
        if self.catalogue:
            found |= {f"matrix/{name}": matrix for name, matrix in self.catalogue.matrices.items()}
            for name, bags in self.catalogue.bags.items():
                found |= {f"{k}/{name}": part for k, part in vars(bags).items() if part is not None}
        return found

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Context":
        def under(kind: str) -> dict[str, np.ndarray]:
            keys = (key for key in arrays if key.startswith(f"{kind}/"))
            return {key.partition("/")[2]: arrays[key] for key in keys}

        history, timelines = under("history"), under("timeline")
        bags = {
            name: Bags(offsets, under("values")[name], under("weights").get(name))
            for name, offsets in under("offsets").items()
        }
        return cls(
            Histories(**history, timelines=timelines) if history else None,
            Rows(under("matrix"), bags, timelines) if under("matrix") else None,
        )
