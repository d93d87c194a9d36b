import io
import itertools
import json
import os
import pickle
import resource
import signal
from contextlib import suppress
from enum import Enum
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from xxhash import xxh3_64_hexdigest

import recpatch
from tests.support.ranks import RankError, on_ranks
from tests.support.runs import mistake


def layer(value, outputs=2):
    model = nn.Linear(3000, outputs)
    nn.init.constant_(model.weight, value)
    return model


def save(path, value):
    recpatch.save_checkpoint(path, layer(value), extra=value)


def loaded_value(path):
    model = layer(0)
    assert recpatch.load_checkpoint(path, model).extra == model.weight.unique().item()
    return model.weight.unique().item()


@pytest.mark.new_ranks
def test_a_kill_at_any_rename_leaves_the_old_checkpoint_or_the_new(tmp_path):
    def save_until(fatal_call):
        calls = itertools.count()

        def call_or_die(original, *args, **kwargs):
            if next(calls) == fatal_call:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*args, **kwargs)

        for name in ("replace", "rename", "rmdir"):
            setattr(os, name, partial(call_or_die, getattr(os, name)))
        save(tmp_path, 2)

    (tmp_path / "notes.txt").write_text("mine")
    values = []
    for fatal_call in range(20):
        on_ranks(0, save, tmp_path, 1)
        with suppress(RankError):
            on_ranks(0, save_until, fatal_call)
            break
        values += on_ranks(0, loaded_value, tmp_path)
    assert values == sorted(values)
    assert set(values) == {1, 2}
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.new_ranks
def test_a_failed_write_raises_on_every_rank_and_keeps_the_old_one(tmp_path):
    def save_without_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        save(tmp_path, 2)

    on_ranks(2, save, tmp_path, 1)
    before = sorted(tmp_path.iterdir())
    message = mistake(save_without_room, ranks=2)
    assert f"cannot write the checkpoint {tmp_path}: on rank 0" in message
    assert sorted(tmp_path.iterdir()) == before
    assert on_ranks(1, loaded_value, tmp_path) == [1]


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "state.json", "complete.json"])
@pytest.mark.parametrize("damage", ["cut", "flip", "remove"])
def test_damage_is_found_before_the_model_is_touched(tmp_path, name, damage):
    on_ranks(0, save, tmp_path, 1)
    data = bytearray((tmp_path / name).read_bytes())
    data[-12] ^= 1
    (tmp_path / name).write_bytes(data if damage == "flip" else data[: len(data) // 2])
    if damage == "remove":
        (tmp_path / name).unlink()

    def load():
        model = layer(0)
        try:
            recpatch.load_checkpoint(tmp_path, model)
        finally:
            assert not model.weight.any()

    # A flipped bit in the marker changes the checksum that it lists for another file.
    expected = "checksum" if (name, damage) == ("complete.json", "flip") else name
    assert expected in mistake(load, ranks=2)


def test_each_error_names_its_cause(tmp_path):
    def load(model, path=tmp_path / "saved"):
        return mistake(lambda: recpatch.load_checkpoint(path, model))

    on_ranks(0, save, tmp_path / "saved", 1)
    message = load(layer(0, outputs=5))
    assert "weight has the shape [2, 3000] in the checkpoint and [5, 3000] in the model" in message
    message = load(nn.Sequential(layer(0)))
    missing = "the checkpoint lacks 0.bias; the checkpoint lacks 0.weight; the model lacks weight"
    assert missing in message
    assert "holds no complete checkpoint" in load(layer(0), tmp_path)
    assert "cannot save extra.0, a set" in mistake(
        lambda: recpatch.save_checkpoint(tmp_path, layer(0), extra=[set()])
    )
    for extra in (torch.eye(2).to_sparse(), np.array(["text"])):
        saving = partial(recpatch.save_checkpoint, tmp_path, layer(0), extra=extra)
        assert "cannot" in mistake(saving, ranks=2)
    (tmp_path / "state.json").write_text("mine")
    assert "would overwrite" in mistake(save, tmp_path, 1)
    (tmp_path / "saved/complete.json").write_text(json.dumps({"format_version": 99}))
    assert "newer recpatch" in load(layer(0))


def test_ranks_that_do_not_share_the_folder_are_told_so(tmp_path):
    def save_apart():
        os.chdir(tmp_path / str(dist.get_rank()))
        model = nn.ParameterDict({str(dist.get_rank()): nn.Parameter(torch.ones(2))})
        recpatch.save_checkpoint("saved", model)

    for rank in "01":
        (tmp_path / rank).mkdir()
    assert "must be on shared storage" in mistake(save_apart, ranks=2)


def rewrite(folder, name, contents):
    """Replace a file of a checkpoint, and give it the right checksum."""
    (folder / name).write_bytes(contents)
    marker = json.loads((folder / "complete.json").read_text())
    marker["xxh3_64"][name] = xxh3_64_hexdigest(contents)
    (folder / "complete.json").write_text(json.dumps(marker))


def test_an_index_opens_that_names_the_members_of_its_enums(tmp_path, monkeypatch):
    monkeypatch.setattr(Enum, "__reduce_ex__", lambda own, _: (getattr, (type(own), own.name)))
    on_ranks(0, save, tmp_path, 7)
    assert b"getattr" in (tmp_path / ".metadata").read_bytes()
    assert on_ranks(0, loaded_value, tmp_path) == [7]


def test_no_pickle_in_a_checkpoint_can_call_a_function(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    def load_each():
        save(tmp_path, 1)
        index = pickle.loads((tmp_path / ".metadata").read_bytes())
        block = io.BytesIO()
        torch.save(MakesAFolder(), block)
        for stored in index.storage_data.values():
            stored.offset, stored.length = 0, block.tell()
        rewrite(tmp_path, "__0_0.distcp", block.getvalue())
        blocks_that_call = pickle.dumps(index)
        stored.relative_path = "../elsewhere"
        for contents, problem in (
            (blocks_that_call, "__0_0.distcp holds no plain"),
            (pickle.dumps(MakesAFolder()), "mkdir, which is not allowed"),
            (pickle.dumps(index), "not in its folder"),
            (pickle.dumps([1]), "is not the index of a checkpoint"),
        ):
            rewrite(tmp_path, ".metadata", contents)
            with pytest.raises(recpatch.UserError, match=problem):
                loaded_value(tmp_path)

    on_ranks(0, load_each)
    assert not (tmp_path / "made").exists()
