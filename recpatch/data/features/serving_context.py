"""What a model needs of its training data to score new rows: users' histories and the items."""

from dataclasses import dataclass, replace

import numpy as np

from recpatch.data.columns.ids import MISSING
from recpatch.data.rows import Rows, arrays_under
from recpatch.data.timelines import Timelines

FILE = "context.safetensors"


@dataclass(frozen=True)
class Histories:
    """All users' events, sorted by user and time. The field names are a stored format."""

    # The distinct users and the distinct times, both sorted.
    users: np.ndarray
    times: np.ndarray
    # The sort key of each event: its index in `users` * (len(times) + 1) + its index in `times`.
    events: np.ndarray
    timelines: Timelines

    @classmethod
    def of(cls, users: np.ndarray, times: np.ndarray, features: Rows) -> "Histories":
        users, user_indices = np.unique(users, return_inverse=True)
        times, time_indices = np.unique(times, return_inverse=True)
        events = user_indices * (len(times) + 1) + time_indices
        order = np.argsort(events, kind="stable")
        return cls(users, times, events[order], Timelines(features.take(order)))

    def users_and_times(self, events: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        user_indices, time_indices = np.divmod(self.events[events], len(self.times) + 1)
        return self.users[user_indices], self.times[time_indices]

    def spans(self, users: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return [rows, 2]: the start and the stop of each user's events before that time.

        A time of NaN takes all of the user's events.
        """
        user_indices = np.searchsorted(self.users, users).clip(max=len(self.users) - 1)
        first_keys = user_indices * (len(self.times) + 1)
        keys = np.stack([first_keys, first_keys + np.searchsorted(self.times, times)], axis=1)
        is_known = (self.users[user_indices] == users) & (users != MISSING)
        return np.where(is_known[:, None], np.searchsorted(self.events, keys), 0)


@dataclass(frozen=True)
class ServingContext:
    histories: Histories | None
    # One encoded row for each item.
    catalogue: Rows | None

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        if self.histories:
            arrays["history/users"] = self.histories.users
            arrays["history/times"] = self.histories.times
            arrays["history/events"] = self.histories.events
            stored = self.histories.timelines.stored
            arrays |= {f"timeline/{name}": values for name, values in stored.matrices.items()}
            bags = Rows({}, stored.bags).to_arrays()
            arrays |= {f"timeline_bags/{key}": array for key, array in bags.items()}
        if self.catalogue:
            arrays |= self.catalogue.to_arrays()
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "ServingContext":
        history = arrays_under("history", arrays)
        bags = Rows.from_arrays(arrays_under("timeline_bags", arrays)).bags
        timelines = Timelines(Rows(arrays_under("timeline", arrays), bags))
        catalogue = Rows.from_arrays(arrays)
        return cls(
            Histories(**history, timelines=timelines) if history else None,
            replace(catalogue, timelines=timelines) if catalogue.matrices else None,
        )
