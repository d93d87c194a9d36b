import re

import pytest

from recpatch import UserError
from recpatch.config.layout import Layout
from recpatch.config_io.loader import dump_config, load_config
from recpatch.diagnostics.preflight import check_setup

BASE = """\
data:
  train: rows.csv
features:
  user: {type: id}
  "I{1..3}": {type: number}
tasks:
  liked: {type: binary}
model:
  type: deepfm
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").touch()
    return tmp_path


def load(text=BASE, *overrides, encoding="utf-8"):
    with open("my.yaml", "w", encoding=encoding, newline="") as file:
        file.write(text)
    return load_config("my.yaml", overrides)


def test_the_required_keys_are_enough(folder):
    config = load()
    assert config.output_dir == str(folder / "runs/my")
    assert {name: f.column for name, f in config.features.items()} == {
        n: n for n in ("user", "I1", "I2", "I3")
    }
    assert (config.data.split.eval, config.data.split.test) == (0.1, 0.1)
    assert (config.train.dense_optimizer.type, config.train.sparse_optimizer.type) == (
        "adam",
        "adagrad",
    )
    assert (config.model.dropout, config.train.early_stopping) == (0, None)


def test_scalars_mean_what_people_mean():
    text = BASE.replace(
        "user: {type: id}", "no: {type: id, column: on}\n  2024: {type: id, column: 007}"
    )
    config = load(text + "train: {max_steps: 1e3, dense_optimizer: {lr: 1e-3}}")
    assert (config.train.max_steps, config.train.dense_optimizer.lr) == (1000, 0.001)
    assert (config.features["no"].column, config.features["2024"].column) == ("on", "007")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "train:\n  epoch: 3", "line 11: train.epoch: unknown key; did you mean 'epochs'?"),
        (
            BASE.replace("features", "feature"),
            "line 3: feature: unknown key; did you mean 'features'?",
        ),
        (BASE + "  hiden: [4]", "line 10: model.hiden: unknown key; did you mean 'hidden'?"),
        (
            BASE.replace("type: id", "typ: id"),
            "line 4: features.user.typ: unknown key; did you mean 'type'?",
        ),
        (
            BASE.replace("deepfm", "depfm"),
            "line 9: model.type: cannot be 'depfm'; did you mean 'deepfm'?",
        ),
        (
            BASE.replace("id}", "id, pooling: man}"),
            "line 4: features.user.pooling: cannot be 'man'; did you mean 'mean'?",
        ),
        (
            BASE + "  hidden:\n  - 4\n  - wide",
            "line 12: model.hidden[1]: must be a whole number, not 'wide'",
        ),
        (BASE + "seed: true", "line 10: seed: must be a whole number, not True"),
        (
            BASE + "train: {batch_size: 0}",
            "line 10: train.batch_size: must be greater than or equal to 1, not 0",
        ),
        (
            BASE.replace("rows.csv", "row.csv"),
            "line 2: data.train: row.csv does not exist; in ., did you mean 'rows.csv'?",
        ),
        (
            BASE.replace("  train: rows.csv", "  root: ."),
            "line 1: data.train: this key is required",
        ),
        (BASE + "model: {type: dlrm}", "line 10: the key 'model' is already on line 8"),
        (BASE.replace("user:", "I2:"), "line 5: the key 'I2' is already on line 4"),
        (BASE.replace("  type", "\ttype"), "line 9: not valid YAML"),
        (
            BASE + "sharding: {usr: row_wise}",
            "line 10: sharding.usr: not an id feature; did you mean 'user'?",
        ),
        (
            BASE.replace("id}", "id, zch: 1}"),
            "line 4: features.user.zch: give it 2 rows or more",
        ),
        (
            BASE.replace("id}", "id, zch: 9, hash: 9}"),
            "line 4: features.user.zch: a feature takes hash or zch",
        ),
        (
            BASE.replace("deepfm", "nowhere:Model"),
            "line 9: model.type: there is no module 'nowhere'",
        ),
        (
            BASE + "train: {early_stopping: {metric: AUC}}",
            "line 10: train.early_stopping.metric: unknown metric; did you mean 'auc'?",
        ),
        (BASE + "extends: my.yaml", "line 10: extends: my.yaml extends itself"),
        (BASE + "seed: !!python/name:os.system", "line 10: the tag"),
    ],
    ids=lambda value: value[:40] if value.startswith("line") else "",
)
def test_a_mistake_names_the_file_the_line_and_the_remedy(text, message):
    with pytest.raises(UserError, match=re.escape(f"my.yaml, {message}")):
        load(text)


@pytest.mark.parametrize(
    ("optimizer", "option"),
    [
        ("sgd", "momentum: 0.9"),
        ("sgd", "weight_decay: 0.1"),
        ("adagrad", "weight_decay: 0.1"),
        ("sgd", "eps: 0.1"),
        ("rowwise_adagrad", "betas: [0.9, 0.9]"),
    ],
)
def test_an_option_that_the_kernel_would_ignore_is_refused_by_name(optimizer, option):
    with pytest.raises(UserError, match=f"{optimizer} would ignore {option.split(':')[0]}"):
        load(BASE + f"train: {{sparse_optimizer: {{type: {optimizer}, {option}}}}}")


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad"])
@pytest.mark.parametrize("option", ["eps: 0.1", "weight_decay: 0.1", "betas: [0.9, 0.9]"])
def test_the_remedy_for_a_refused_option_works_on_a_cpu(optimizer, option):
    def problem(train):
        try:
            check_setup(Layout(load(BASE + f"train: {{{train}}}")), "cpu")
        except UserError as error:
            return str(error)
        return None

    remedy = (problem(f"sparse_optimizer: {{type: {optimizer}, {option}}}") or "").split("; ")[-1]
    if remedy.startswith("it works with"):
        for other in remedy.removeprefix("it works with ").split(" or "):
            assert problem(f"sparse_optimizer: {{type: {other}, {option}}}") is None
    if option.startswith("weight_decay") and optimizer == "rowwise_adagrad":
        assert not remedy
    elif option.startswith("weight_decay"):
        assert "train.embedding_l2" in remedy
        assert problem(f"sparse_optimizer: {{type: {optimizer}}}, embedding_l2: 0.1") is None
    if option.startswith("betas"):
        assert "only adam takes it" in remedy


def test_what_needs_the_cpu_kernels_is_refused_by_its_key_without_them(monkeypatch):
    def check(optimizer, *overrides):
        config = load(BASE + f"train: {{sparse_optimizer: {optimizer}}}", *overrides)
        check_setup(Layout(config), "cpu")

    check("{type: adam}")
    with pytest.raises(UserError, match=r"sparse_optimizer.type: .*dtype fp32"):
        check("{type: adam}", "features.user.dtype=fp16")
    monkeypatch.setattr("recpatch.patches.lookups.cpu_kernels._loops", lambda: None)
    with pytest.raises(UserError, match=r"sparse_optimizer.type: .*install numba"):
        check("{type: adam}")
    with pytest.raises(UserError, match=r"sparse_optimizer.weight_decay: .*install numba"):
        check("{type: rowwise_adagrad, weight_decay: 0.1}")


def test_a_child_merges_into_its_parent_and_null_takes_a_key_away(folder):
    (folder / "shared").mkdir()
    (folder / "shared/base.yaml").write_text(BASE + "train: {epochs: 7, batch_size: 9}")
    config = load(
        "extends: shared/base.yaml\nfeatures: {user: {hash: 5}, I2: null}\ntrain: {epochs: 3}"
    )
    assert (config.train.epochs, config.train.batch_size, config.features["user"].hash) == (3, 9, 5)
    assert list(config.features) == ["user", "I1", "I3"]


def test_a_mistake_in_the_parent_is_placed_there(folder):
    (folder / "base.yaml").write_text(BASE + "sead: 1")
    with pytest.raises(UserError, match=r"^base.yaml, line 10: sead"):
        load("extends: base.yaml")


def test_overrides():
    config = load(
        BASE.replace("user:", "user.id:"),
        "train.sparse_optimizer.lr=5e-2",
        "model.hidden=[8, 4]",
        "model.hidden.1=2",
        "features.user.id.separator=|",
        "features.I{2..3}.transform=none",
        "sharding={user.id: row_wise}",
    )
    assert (config.train.sparse_optimizer.lr, config.model.hidden) == (0.05, [8, 2])
    assert (config.features["user.id"].separator, config.sharding) == ("|", {"user.id": "row_wise"})
    assert [f.transform for f in Layout(config).dense_features.values()] == [
        "standardize",
        "none",
        "none",
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trian.epochs=3", "did you mean 'train'"),
        ("train.epochs=many", "whole number"),
        ("epochs", "KEY=VALUE"),
        ("data.train.x=1", "there is no 'x'"),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(UserError, match=f"the override '{override}'.*{message}"):
        load(BASE, override)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_saved_on_windows(encoding):
    text = BASE.replace("user", "café")
    assert load(text.replace("\n", "\r\n"), encoding=encoding) == load(text)


def test_anchors_and_merge_keys():
    text = BASE.replace(
        "user: {type: id}", "a: &id {type: id, hash: 4}\n  b: {<<: *id, hash: 5}\n  c: *id"
    )
    assert [f.hash for f in Layout(load(text)).sparse_features.values()] == [4, 5, 4]


def test_the_resolved_config_loads_as_itself():
    config = load(BASE.replace("user:", "'1e3':"), "train.early_stopping={}")
    assert load(dump_config(config)) == config
    assert load_config(config.model_dump(exclude_none=True)) == config


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"model": {"type": "own:Model", "cap": float("inf")}}, "model.cap must be a finite"),
        ({"train": {"clip_grad_norm": float("nan")}}, "train.clip_grad_norm must be a finite"),
        ({"features": {"I{1..3}": {"type": "id"}, "I2": {"type": "id"}}}, "'I2' is already there"),
    ],
)
def test_a_dict_follows_the_rules_of_a_file(section, message):
    with pytest.raises(UserError, match=f"^the config: .*{message}"):
        load_config(load(BASE).model_dump(exclude_none=True) | section)


ALIASES = "a0: &a0 [x, x, x]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 25)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "#" * 2**20, "up to 1,048,576 bytes"),
        ("a: " + "[" * 1000 + "]" * 1000, "nested more than 32"),
        ("a: &a [*a]", "nested more than 32"),
        (ALIASES, "expand to over 200,000 values"),
        (BASE.replace("1..3", "1..999999"), "at most 10,000 names"),
    ],
    ids=["size", "nesting", "cycle", "aliases", "range"],
)
def test_limits(text, message):
    with pytest.raises(UserError, match=message):
        load(text)


@pytest.mark.parametrize(("value", "example"), [("number", "number"), ("16", "id"), ("[a]", "id")])
def test_a_feature_that_is_no_mapping_is_shown_a_valid_one(value, example):
    with pytest.raises(UserError, match=f"must be a mapping such as {{type: {example}}}, not"):
        load(BASE, f"features.user={value}")
