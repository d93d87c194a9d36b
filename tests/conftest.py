import os

# The tests in tests/gpu give the user's choice of GPUs back to the ranks that they spawn.
if "CUDA_VISIBLE_DEVICES" in os.environ:
    os.environ.setdefault("RECPATCH_TEST_GPUS", os.environ["CUDA_VISIBLE_DEVICES"])
# Before torch loads: ranks are forked, and neither OpenMP's threads nor CUDA survive a fork.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")

import gc
import logging
import random
import sys
import uuid
from contextlib import nullcontext
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

# Every Python that a test starts runs the sitecustomize.py of this folder.
STARTUP_FOLDER = Path(__file__).parent / "support" / "startup"
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), str(STARTUP_FOLDER)])
# Without cached bytecode, each of them would compile recpatch anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# No test cuts the power, and a small run would wait for the disk for a third of its time.
os.fsync = os.fstat

# Each call of their ranks starts on stock TorchRec.
_OF_THE_LIBRARY = {
    *("distributed", "gpu", "parallel", "patches", "sharded"),
    *("test_examples.py", "test_shared_ranks.py"),
}


def pytest_sessionstart(session):
    """Tests look for phrases and paths in the output, so its lines must not be wrapped."""
    if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
        reporter._tw.fullwidth = reporter._tw.fullwidth
    os.environ["COLUMNS"] = "10000"


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="run a quick sample of every test file")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("fast"):
        return
    from tests.support.fast_selection import select_fast

    selected = select_fast(items)
    config.hook.pytest_deselected(items=list(set(items) - set(selected)))
    items[:] = selected


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports torch, whose million objects stay, so looking for garbage is wasted."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _no_charts(request):
    """Skip the HTML report, whose charts take longer to draw than most runs here take to train."""
    with pytest.MonkeyPatch.context() as patch:
        if _uses_ranks() and not _draws_charts(request):
            patch.setattr(_seams().WRITE_REPORT, lambda *args: None)
        yield


@pytest.fixture(autouse=True, scope="module")
def _tiny_tables_are_sharded(request):
    """The tables here stand for large ones, so the planner must not simply copy them to each rank.

    A command in a new Python keeps the default.
    """
    with pytest.MonkeyPatch.context() as patch:
        if _uses_ranks() and not _keeps_small_tables(request):
            patch.setattr(_seams().MAX_REPLICATED_VALUES, 0)
        yield


@pytest.fixture(autouse=True, scope="module")
def _unpatched_parent():
    """Some files apply the patches in this process, and the next file's ranks are its forks."""
    yield
    if _uses_ranks():
        _seams().reset_patches()


@pytest.fixture(autouse=True, scope="module")
def _ranks_of_the_file(request):
    """Files share their ranks, if they need the same patches and the fixtures above agree."""
    is_of_trainer = request.path.relative_to(Path(__file__).parent).parts[0] not in _OF_THE_LIBRARY
    owner = is_of_trainer, _draws_charts(request), _keeps_small_tables(request)
    if _uses_ranks():
        sys.modules["tests.support.fast_forks"].patches_may_stay = is_of_trainer
    with _sharing_ranks(None if request.node.get_closest_marker("new_ranks") else owner):
        yield


@pytest.fixture(autouse=True)
def _ranks_of_the_test(request):
    """A test that changes its own process or its ranks' gets new forks for each call."""
    needs_new = "monkeypatch" in request.fixturenames or request.node.get_closest_marker(
        "new_ranks"
    )
    with _sharing_ranks(None) if needs_new else nullcontext():
        yield


@pytest.fixture(autouse=True, scope="session")
def _no_ranks_are_left():
    yield
    if _uses_ranks():
        sys.modules["tests.support.ranks"].close_shared_ranks()


def _draws_charts(request):
    return request.module.__name__.startswith("tests.report.")


def _keeps_small_tables(request):
    return request.module.__name__.endswith("test_small_tables")


def _uses_ranks():
    return "tests.support.ranks" in sys.modules


def _seams():
    return sys.modules["tests.support.seams"]


def _sharing_ranks(owner):
    if not _uses_ranks():  # Importing them would load torch.
        return nullcontext()
    return sys.modules["tests.support.ranks"].sharing_ranks(owner)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("RECPATCH_DATA")
    if not folder:
        pytest.skip("set RECPATCH_DATA to a folder that holds the real data sets")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def shop_data(tmp_path_factory):
    from recpatch.cli import main

    folder = tmp_path_factory.mktemp("shop")
    assert main(["data", "demo", str(folder), "--rows=4000"]) == 0
    return folder


@pytest.fixture
def shop(shop_data, tmp_path):
    """A small config as a dict, with every kind of feature and both kinds of task."""
    return {
        "output_dir": str(tmp_path / "run"),
        "data": {
            "root": str(shop_data),
            "train": "events.csv",
            "split": {"by": "row", "eval": 0.1, "test": 0.1},
            "join": [{"path": "items.csv", "key": "item"}],
        },
        "features": {
            "user": {"type": "id"},
            "item": {"type": "id", "hash": 37},
            "tags": {"type": "id", "separator": "|", "pooling": "mean"},
            "price": {"type": "number", "transform": "log1p"},
        },
        "tasks": {
            "clicked": {"type": "binary", "group_by": "user"},
            "seconds": {"type": "regression", "weight": 0.5},
        },
        "model": {"type": "deepfm", "embedding_dim": 6, "hidden": [16]},
        # 3,200 training rows: neither 2 nor 3 ranks divide a batch, and an epoch's last has 2 rows.
        # Few tests read the checkpoint of that epoch.
        "train": {"batch_size": 533, "max_steps": 8, "log_every": 1, "checkpoint_every": 100},
    }


@pytest.fixture
def one_cache(shop, tmp_path_factory):
    """For tests of models, which need not each encode the same rows again."""
    shop["data"]["cache"] = str(tmp_path_factory.getbasetemp() / "shop-cache")


@pytest.fixture
def refusal(capfd):
    """Runs a command that must exit with code 2, and returns its one line of error."""
    from tests.support.commands import cli

    def run(*words):
        capfd.readouterr()
        assert cli(*words) == 2
        (line,) = capfd.readouterr().err.splitlines()
        return line

    return run


@pytest.fixture
def new_rows(shop_data):
    """Rows to predict: no labels, and unseen ids and missing values in every column."""
    from tests.support.commands import read_rows

    rng = random.Random(0)
    rows = read_rows(shop_data / "events.csv")[::7]
    unseen = {"user": "stranger", "item": "9999", "timestamp": "1600000000"}
    return [
        {name: rng.choice([row[name]] * 8 + [other, None]) for name, other in unseen.items()}
        | {"n": str(n)}
        for n, row in enumerate(rows)
    ]


@pytest.fixture(scope="module")
def s3_server():
    pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.server")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The URL of an empty bucket on loopback."""
    import requests

    settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "ENDPOINT_URL": s3_server}
    for name, value in (settings | {"EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    name = uuid.uuid4().hex
    requests.put(f"{s3_server}/{name}", timeout=30).raise_for_status()
    return f"s3://{name}"
