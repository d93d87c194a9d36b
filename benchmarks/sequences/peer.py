"""RecTools' SASRec, in its own environment: `peer.py EVENTS_CSV SECONDS`.

It trains until the time is up, and prints each epoch's training seconds so far and eval scores.
The model and the loss are those of RecTools' published Beauty result, and the learning rate is
raised to ours.
"""

import json
import sys
import time

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Callback, Trainer
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel


def split(path: str) -> tuple[pd.DataFrame, pd.Series]:
    """Return the training rows and each user's eval item, as `split: {by: last}` has them."""
    log = pd.read_csv(path).rename(columns={"user": Columns.User, "item": Columns.Item})
    log[Columns.Datetime] = pd.to_datetime(log.index, unit="s")
    log[Columns.Weight] = 1.0
    later_rows = log.groupby(Columns.User).cumcount(ascending=False)
    return log[later_rows >= 2], log[later_rows == 1].set_index(Columns.User)[Columns.Item]


class Evaluation(Callback):
    def __init__(self, dataset: Dataset, targets: pd.Series, seconds: float) -> None:
        self.dataset, self.targets, self.limit = dataset, targets, seconds
        self.model: SASRecModel | None = None
        self.seconds = 0.0

    def __deepcopy__(self, memo: dict) -> "Evaluation":
        """RecTools copies its trainer, and a copy of this would hold a copy of the model."""
        return self

    def on_train_epoch_start(self, trainer, module) -> None:
        self.started = time.process_time()

    def on_train_epoch_end(self, trainer, module) -> None:
        self.seconds += time.process_time() - self.started
        self.model.is_fitted = True
        best = self.model.recommend(self.targets.index, self.dataset, k=10, filter_viewed=True)
        module.train()
        places = best[Columns.Rank][best[Columns.Item] == best[Columns.User].map(self.targets)]
        gain = (1 / np.log2(1 + places)).sum()
        scores = {"hr@10": len(places) / len(self.targets), "ndcg@10": gain / len(self.targets)}
        print(json.dumps({"seconds": self.seconds, **scores}), flush=True)
        trainer.should_stop = self.seconds >= self.limit


def main(path: str, seconds: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    rows, targets = split(path)
    dataset = Dataset.construct(rows)
    evaluation = Evaluation(dataset, targets, float(seconds))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    evaluation.model = SASRecModel(
        n_factors=64,
        n_blocks=1,
        n_heads=1,
        dropout_rate=0.2,
        session_max_len=50,
        loss="sampled_softmax",
        n_negatives=256,
        lr=3e-3,
        batch_size=128,
        get_trainer_func=lambda: Trainer(max_epochs=1000, callbacks=[evaluation], **quiet),
    )
    evaluation.model.fit(dataset)


if __name__ == "__main__":
    main(*sys.argv[1:])
