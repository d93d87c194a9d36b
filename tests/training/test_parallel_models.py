"""The models with parallel parts or sequences keep the promise."""

import pytest

import recpatch
from tests.support.overrides import MODELS
from tests.support.runs import mistake, train, verified

pytestmark = pytest.mark.usefixtures("one_cache")

# Plain SGD shows a wrong scale, and the clipping a norm that is not global.
SGD = [
    "train.dense_optimizer={type: sgd, lr: 0.2}",
    "train.sparse_optimizer={type: sgd, lr: 0.2}",
    "train.clip_grad_norm=0.3",
]


@pytest.mark.parametrize("model", MODELS)
def test_ten_losses_agree_with_one_ranks(shop, model):
    settings = [*MODELS[model], "train.max_steps=10", "train.eval_every=10"]
    unsplit = [
        setting.replace("parallel=true", "parallel=false").replace(
            "parallel: true", "parallel: false"
        )
        for setting in settings
    ]
    # Adam has a state to split too, which is alike for all models with the same kind of layer.
    with_adam = [(2, [])] * (model in ("deepfm", "mmoe", "sasrec"))
    for ranks, optimizers in (*with_adam, (3, SGD)):
        alone = train(shop, *unsplit, *optimizers, name=f"alone-{ranks}")
        run = train(shop, *settings, *optimizers, ranks=ranks, name=f"split-{ranks}")
        assert len(run.losses) == 10
        assert run.losses == pytest.approx(alone.losses, abs=1e-4)
        (tested,), (tested_alone,) = run.records("test"), alone.records("test")
        assert tested["loss"] == pytest.approx(tested_alone["loss"], abs=1e-4)
        assert tested["rows"] == tested_alone["rows"]
        assert {k: v.shape for k, v in run.weights().items()} == {
            k: v.shape for k, v in alone.weights().items()
        }


@pytest.mark.parametrize("model", ["din", "mmoe", "sasrec", "two_tower"])
def test_verify_agrees(shop, model):
    found = verified(shop, *MODELS[model])
    assert found, str(found)


@pytest.mark.parametrize("sharding", ["table_wise", "column_wise", "data_parallel"])
def test_a_shared_sequence_table_under_each_sharding(shop, sharding):
    found = verified(shop, *MODELS["din"], f"sharding.item={sharding}")
    assert found, str(found)


def test_a_sequence_from_a_column_in_a_zch_table(shop):
    features = (
        "features={user: {type: id, zch: 99}, liked: {type: sequence, of: user, column: tags}}"
    )
    found = verified(shop, features, "model={type: din}")
    assert found, str(found)


def test_each_experts_load_is_in_the_log(shop):
    run = train(shop, *MODELS["mmoe"], ranks=2)
    loads = [record["expert_load"] for record in run.records("train")]
    assert all(len(load) == 5 and sum(load) == pytest.approx(1, abs=1e-4) for load in loads)
    assert loads == [
        record["expert_load"]
        for record in train(shop, *MODELS["mmoe"], name="alone").records("train")
    ]
    assert "too few for 2 ranks" in mistake(
        recpatch.train,
        shop,
        [
            *MODELS["mmoe"],
            "model.experts=1",
            "model.top_k=1",
            "output_dir=" + str(run.folder / "x"),
        ],
        ranks=2,
    )


def test_missing_labels_weigh_nothing_and_are_left_out_of_the_metrics(shop, tmp_path):
    rows = "".join(f"u{n % 7},{n % 2},{'' if n % 4 else n % 3}\n" for n in range(40))
    (tmp_path / "rows.csv").write_text("user,clicked,seconds\n" + rows)
    data = (
        f"data={{train: {tmp_path}/rows.csv, test: {tmp_path}/rows.csv, train_on_held_out: true}}"
    )
    settings = [
        data,
        "features={user: {type: id}}",
        "model={type: mmoe}",
        "tasks.seconds.loss='torch.nn:L1Loss'",
    ]
    assert "missing: skip" in mistake(recpatch.train, shop, settings)
    (test,) = train(shop, *settings, "tasks.seconds.missing=skip", ranks=2).records("test")
    assert test["loss"] == pytest.approx(
        test["clicked"]["logloss"] + 0.5 * test["seconds"]["mae"] * 10 / 40
    )
