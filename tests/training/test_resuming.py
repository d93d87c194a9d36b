import json
import os
import shutil

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import recpatch
from tests.support import seams
from tests.support.overrides import SASREC, STILL
from tests.support.ranks import on_ranks
from tests.support.runs import killed, mistake, train

LONGER = ["train.max_steps=30", "train.checkpoint_every=5", "train.batch_size=200"]
MMOE = ["model={type: mmoe, hidden: [8], tower_hidden: [4], expert_parallel: true}"]


@pytest.mark.parametrize(
    "overrides",
    [
        [
            *("model.dropout=0.2", "train.schedule={warmup_steps: 12, decay: cosine}"),
            *("features.user.zch=18", "features.user.evict_every=3", "features.user.eviction=lru"),
        ],
        [*MMOE, "sharding={user: data_parallel, item: column_wise}"],
    ],
    ids=["dropout-zch", "experts"],
)
def test_on_the_same_ranks_a_resumed_run_is_bit_identical(shop, overrides):
    overrides = [*LONGER, "train.max_steps=18", "train.log_every=4", *overrides]
    straight = train(shop, *overrides, ranks=3, name="straight")
    assert killed(shop, *overrides, ranks=3, at=12).checkpoints == [5, 10]
    resumed = train(shop, *overrides, ranks=3)
    assert resumed.history() == straight.history()
    torch.testing.assert_close(resumed.weights(), straight.weights(), rtol=0, atol=0)
    assert [r["rows"] for r in resumed.result["ranks"]] == [
        r["rows"] for r in straight.result["ranks"]
    ]
    board = EventAccumulator(str(resumed.folder / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [4, 8, 12, 16, 18]


def test_killed_on_two_ranks_and_on_three_and_finished_on_one(shop, tmp_path, monkeypatch):
    def noting_rows(config, rows, chosen, rank, ranks):
        with open(tmp_path / "rows", "a") as file:
            if dist.get_rank() == 0:
                print(chosen.tolist(), file=file)

    def take_rows():
        lines = (tmp_path / "rows").read_text().splitlines()
        (tmp_path / "rows").unlink()
        return lines

    longer = [*LONGER, "train.max_steps=45"]
    seams.call_before(monkeypatch, seams.MAKE_BATCH, noting_rows)
    straight, rows = train(shop, *longer, ranks=2, name="straight"), take_rows()
    killed(shop, *longer, "sharding={user: column_wise, tags: data_parallel}", ranks=2, at=13)
    assert take_rows()[:13] == rows[:13]
    killed(shop, *longer, "model.tensor_parallel=true", ranks=3, at=33)
    assert take_rows()[:23] == rows[10:33]
    resumed = train(shop, *longer, ranks=1)
    assert take_rows() == rows[30:]
    assert resumed.losses == pytest.approx(straight.losses, abs=1e-4)
    steps = [[(r["step"], r["split"]) for r in run.history()] for run in (resumed, straight)]
    assert steps[0] == steps[1]
    losses = [run.result["test"]["clicked"]["logloss"] for run in (resumed, straight)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.mark.parametrize("model", [SASREC, MMOE], ids=["sasrec", "mmoe"])
def test_split_layers_go_on_with_other_ranks(shop, model):
    overrides = [*LONGER, *model, "train.max_steps=10"]
    straight = train(shop, *overrides, name="straight")
    killed(shop, *overrides, ranks=3, at=6)
    assert train(shop, *overrides, ranks=2).losses == pytest.approx(straight.losses, abs=1e-4)


def test_early_stopping_remembers_its_best_and_its_patience(shop):
    overrides = ["train.eval_every=2", "train.batch_size=16", "train.sparse_optimizer.lr=0.5"]
    overrides += [
        "train.max_steps=500",
        "train.checkpoint_every=1",
        "train.early_stopping.patience=3",
    ]
    straight = train(shop, *overrides, name="straight")
    best, last = straight.result["best_step"], straight.result["steps"]
    assert killed(shop, *overrides, at=last - 1).checkpoints == [best, last - 3, last - 2]
    assert train(shop, *overrides).history() == straight.history()
    assert "early_stopping.patience" in mistake(
        recpatch.train, shop, [*overrides, "train.max_steps=900"]
    )


def test_more_steps_go_on_from_a_finished_run_and_keep_its_result(shop):
    first = train(shop, "train.max_steps=7").result
    run = train(shop, "train.max_steps=30", "train.keep_checkpoints=1", ranks=2)
    straight = train(shop, "train.max_steps=30", name="straight")
    assert run.losses == pytest.approx(straight.losses, abs=1e-4)
    assert json.loads((run.folder / "result-step-7.json").read_text()) == first
    assert (run.result["steps"], run.checkpoints) == (30, [7, 30])
    for override in ("train.max_steps=20", "train.dense_optimizer.lr=0.5"):
        message = mistake(recpatch.train, shop, ["train.max_steps=30", override])
        assert f"finished run of another config: {override.split('=')[0]} was" in message


def test_other_learning_rates_take_effect(shop):
    before = killed(shop, *LONGER, at=7).weights()
    run = train(shop, *LONGER, "train.dense_optimizer.lr=0", "train.sparse_optimizer.lr=0")
    torch.testing.assert_close(run.weights(), before, rtol=0, atol=0)
    assert [record["lr"] for record in run.records("train")] == [1e-3] * 5 + [0] * 25


def test_another_model_or_other_data_is_refused_by_key(shop, shop_data, tmp_path):
    def refusal(*overrides):
        return mistake(recpatch.train, shop, [*LONGER, *overrides])

    run = killed(shop, *LONGER, at=7)
    before = run.history()
    message = refusal("model.hidden=[8]", "features.tags=null", "train.batch_size=9", "seed=1")
    for part in (
        "model.hidden was [16], is [8]",
        "features.tags is gone",
        "train.batch_size",
        "seed",
    ):
        assert part in message
    assert "train.max_steps: that is 3 steps" in refusal("train.max_steps=3")
    moved = shutil.copytree(shop_data, tmp_path / "moved", copy_function=shutil.copy)
    events = (moved / "events.csv").read_text()
    (moved / "events.csv").write_text(
        events.replace("\nu1,", "\nu2,", 1).replace('\n"u1",', '\n"u2",', 1)
    )
    assert "the data has changed" in refusal(f"data.root={moved}")
    assert run.history() == before

    (moved / "events.csv").write_text(events)
    shutil.rmtree(run.folder / "cache")
    run.folder.rename(tmp_path / "elsewhere")
    assert train(shop, *LONGER, f"data.root={moved}", name="elsewhere").history()[:7] == before


def test_a_damaged_checkpoint_gives_way_to_the_one_before(shop, capfd):
    overrides = [*LONGER, "train.max_steps=15"]
    straight = train(shop, *overrides, ranks=2, name="straight")
    run = killed(shop, *overrides, ranks=2, at=12)
    newest = run.folder / "checkpoints/step-00000010/__1_0.distcp"
    os.truncate(newest, newest.stat().st_size - 1)
    with open(run.folder / "metrics.jsonl", "a") as metrics:
        metrics.write('{"step": 13, "spl')
    capfd.readouterr()
    killed(shop, *overrides, ranks=2, at=7)
    assert (
        capfd.readouterr().out.count("wrong checksum; falling back to the checkpoint of step 5")
        == 1
    )
    older = run.folder / "checkpoints/step-00000005/__0_0.distcp"
    whole = older.read_bytes()
    older.write_bytes(whole[::-1])
    assert "every checkpoint is damaged" in mistake(recpatch.train, shop, overrides, ranks=2)
    older.write_bytes(whole)
    assert train(shop, *overrides, ranks=2).history() == straight.history()


def test_two_live_runs_cannot_share_a_folder(shop):
    def start_another(record):
        if record["step"] == 2:
            with pytest.raises(recpatch.UserError, match="another run is using"):
                recpatch.train(shop)
            raise recpatch.UserError("it was refused")

    assert mistake(lambda: recpatch.train(shop, on_log=start_another)) == "it was refused"


def test_by_default_each_epoch_is_saved_and_long_ones_on_the_way(shop, monkeypatch):
    overrides = ["train.max_steps=16", "train.keep_checkpoints=99", "train.checkpoint_every=null"]
    plain = train(shop, *overrides, ranks=2)
    assert plain.checkpoints == [7, 14, 16]
    monkeypatch.setattr(seams.SECONDS_BETWEEN_CHECKPOINTS, 0)
    often = train(shop, *overrides, ranks=2, name="often")
    assert len(often.checkpoints) >= 8
    assert often.history() == plain.history()


def test_a_checkpoint_without_its_marker_is_damaged_and_not_deleted(shop):
    overrides = [*LONGER, "train.keep_checkpoints=1"]
    saved = killed(shop, *overrides, at=7).folder / "checkpoints/step-00000005"
    (saved / "complete.json").unlink()
    assert "every checkpoint is damaged" in mistake(recpatch.train, shop, overrides)
    assert (saved / "__0_0.distcp").exists()


def test_a_run_that_has_lost_its_best_checkpoint_still_finishes(shop, capfd):
    overrides = [*LONGER, "train.eval_every=2", "train.early_stopping.patience=99"]
    overrides += ["train.dense_optimizer.lr=0", "train.sparse_optimizer.lr=0"]
    shutil.rmtree(killed(shop, *overrides, at=12).folder / "checkpoints/step-00000002")
    assert "best_step" not in train(shop, *overrides).result
    assert "the last model, not the best" in capfd.readouterr().out


def test_a_users_model_with_wrapped_parts_starts_the_next_run_and_is_served(
    shop, new_rows, tmp_path
):
    shop["model"] = {"type": "tests.support.own_wrapped:Wrapped", "embedding_dim": 4}
    old = train(shop)
    new = train(shop, *STILL, f"train.warm_start={old.folder}", name="new")
    assert "objective.model.head.weight" in old.weights()
    torch.testing.assert_close(new.weights(), old.weights(), rtol=0, atol=0)

    def served_and_predicted():
        recpatch.export(old.folder, tmp_path / "bundle", allow_code=True)
        served = recpatch.load(tmp_path / "bundle", allow_code=True).predict(new_rows[:9])
        return served, recpatch.predict(old.folder, new_rows[:9], allow_code=True)

    ((served, predicted),) = on_ranks(1, served_and_predicted)
    assert served["clicked"].to_pylist() == pytest.approx(
        predicted["clicked"].to_pylist(), abs=1e-5
    )
