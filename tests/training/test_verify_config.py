import re

import pytest
import torch

from tests.support.processes import forked_command
from tests.support.runs import verified, write_config

MIXED = "sharding={user: data_parallel, item: table_wise, tags: row_wise}"


@pytest.mark.parametrize(
    "overrides",
    [
        [MIXED, "model.dropout=0.5", "train.clip_grad_norm=0.01", "train.schedule.warmup_steps=9"],
        ["features.user.zch=30", "train.sparse_optimizer.type=rowwise_adagrad"],
    ],
)
def test_a_sound_config_agrees(shop, overrides):
    found = verified(shop, *overrides, ranks=3)
    assert found, str(found)
    (parts,) = re.findall(r"agree over 7 steps: (.*)\.", found.printed)
    assert set(parts.split(", ")) == {"user", "item", "tags", "the dense part"}


class Centred(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.tasks, self.scale = list(spec.tasks), torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        scores = self.scale * inputs.embeddings["user"][:, 0] + inputs.numbers[:, 0]
        return dict.fromkeys(self.tasks, scores - scores.mean())


def test_a_model_whose_rows_depend_on_each_other_is_found_out(shop):
    found = verified(shop, f"model={{type: '{__name__}:Centred'}}")
    assert found.exit_code == 1
    assert re.search(r"The (.*?) differs", found.printed)[1] == "output of the dense part"


def test_the_command_finds_the_leak_in_stock_torchrec(shop, tmp_path):
    shop["features"]["labels"] = {"type": "id", "column": "tags", "separator": "|"}
    shop["train"]["batch_size"] = 100
    shop["sharding"] = {"tags": "row_wise", "labels": "table_wise"}
    config = write_config(shop, tmp_path / "shop.yaml")
    done = forked_command("recpatch", "verify", config, "--nproc", 2, "--stock")
    assert (done.returncode, done.stderr) == (1, "")
    assert "The output of table 'labels', feature 'labels' differs in step 1" in done.stdout
    assert verified(shop)
