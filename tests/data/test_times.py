"""Times keep their order to the nanosecond, and each is read by itself."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recpatch import UserError
from recpatch.bundle.manifest import portable
from recpatch.data.overlaps import repeated_events
from recpatch.features.events import Events
from recpatch.migration.arrays import upgrade_context
from recpatch.read.times import instants_of, read_exact_times, read_times, seconds_of, times_reader
from recpatch.read.values import BadValue
from tests.data.conftest import everything
from tests.support import seams

# They cross a microsecond and a second. Item n comes at the n-th, and files list them backwards.
COUNTS = [1_700_000_000 * 10**9 + step for step in (-1001, -1000, -2, -1, 0, 1, 100, 999, 1000)]
FORMS = {
    "integers": pa.array(COUNTS),
    "timestamps": pa.array(COUNTS, pa.timestamp("ns", "UTC")),
    "digits": pa.array(map(str, COUNTS)),
    "dates": pa.array(str(np.datetime64(count, "ns")) for count in COUNTS),
    "fractions": pa.array(f"{Decimal(count) / 10**9:.9f}" for count in COUNTS),
}


@pytest.fixture
def load_log(load, tmp_path):
    def load_log(times, suffix="parquet", split=None):
        items = list(range(len(times)))
        table = pa.table({"user": [1] * len(items), "item": items, "time": times})
        table = table.append_column("y", [[item % 2 for item in items]]).take(items[::-1])
        pq.write_table(table, tmp_path / "log.parquet")
        lines = [",".join(map(str, row.values())) for row in table.drop(["time"]).to_pylist()]
        if suffix == "csv":
            lines = [f"{line},{time}" for line, time in zip(lines, table["time"].to_pylist())]
        return load(
            {"log.csv": "\n".join(["user,item,y,time", *lines])},
            data={
                "train": f"log.{suffix}",
                "history": {"user": "user", "time": "time"},
                "split": split or {},
            },
            features={"item": {"type": "id", "size": 9}, "past": {"type": "history", "of": "item"}},
        )

    return load_log


def events_of(dataset):
    return Events.from_arrays(dataset.context)


def earlier_events(events, times):
    instants = read_exact_times(times).instants
    return events.before(np.ones(len(times), np.int64), instants)[:, 1].tolist()


@pytest.mark.parametrize(
    ("form", "suffix"),
    [
        *((form, "parquet") for form in FORMS),
        ("digits", "csv"),
        ("dates", "csv"),
        ("fractions", "csv"),
    ],
)
def test_nanoseconds_order_the_split_and_the_histories(load_log, form, suffix):
    dataset = load_log(FORMS[form], suffix, split={"by": "last"})
    for name, item in (("eval", 7), ("test", 8)):
        batch = everything(dataset, name)
        assert batch.feature("item")[0].tolist() == [item]
        assert batch.feature("past")[0].tolist() == list(range(item))
    asked_as = [form] if form == "fractions" else set(FORMS) - {"fractions"}
    for other in asked_as:
        assert earlier_events(events_of(dataset), FORMS[other]) == list(range(9))


def test_a_nanosecond_after_a_whole_second_is_after_it(load_log):
    events = events_of(load_log(pa.array([1_700_000_000, 1_700_000_001])))
    assert earlier_events(events, pa.array([*COUNTS[3:6], None])) == [0, 0, 1, 2]


@pytest.mark.parametrize("form", ["integers", "timestamps"])
def test_events_that_were_stored_as_seconds_are_not_taken_for_others(load_log, form):
    dataset = load_log(FORMS[form])
    seconds, instants = read_exact_times(FORMS[form])
    users, new = np.ones(9, np.int64), events_of(dataset)
    arrays = seams.events_of(users, seconds, new.columns).to_arrays()
    arrays["history/times"] = arrays.pop("history/instants")
    old = Events.from_arrays(upgrade_context(arrays, dataset.encoder))
    assert (np.array(earlier_events(old, FORMS[form])) <= np.arange(9)).all()
    assert earlier_events(old, pa.array([COUNTS[-1] + 2000])) == [9]
    for events in (old, new):
        assert repeated_events(dataset.encoder, events, users, instants, np.arange(9)).all()


def test_a_float_equals_its_text():
    floats = 1_700_000_000 + np.random.default_rng(0).random(100)
    texts = pa.array(map(str, floats.tolist()))
    assert read_exact_times(texts).instants.tolist() == instants_of(floats).tolist()


@pytest.mark.parametrize(
    "values",
    [
        [20240131, 202401311830, 5, 0, None, 1_700_000_000, 1_700_000_000_123, COUNTS[5]],
        ["20240131", "2024-01-31 18:30", "31.01.2024", " 1700000000", "NA", str(COUNTS[5]), "1.5"],
    ],
)
def test_a_value_is_read_as_it_is_alone(values):
    column = pa.array(values)
    alone = [read_exact_times(column[row : row + 1]) for row in range(len(column))]
    for together, parts in zip(read_exact_times(column), zip(*alone)):
        np.testing.assert_array_equal(together, np.concatenate(parts))


def test_seconds_since_a_log_began_stay_counts_when_they_look_like_dates(load_log):
    counts = [5, 18_000_000, 20_240_131, 20_240_132, 22_000_000]
    dataset = load_log(pa.array(counts), split={"by": "last"})
    assert everything(dataset, "test").feature("past")[0].tolist() == [0, 1, 2, 3]
    read_in_a_bundle = times_reader(portable(dataset.encoder.layout).data)
    assert read_in_a_bundle(pa.array([20_240_131])).seconds.tolist() == [20_240_131]


def test_a_count_whose_neighbours_are_dates_is_refused():
    with pytest.raises(BadValue, match="near it are read as dates"):
        read_times(pa.array([18_000_000, 20_240_131, 20_240_132]))


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%S%z",
        "%Y/%m/%d %I:%M:%S %p %z",
        "%d.%m.%Y %H:%M:%S,%f%z",
        "%d %b %Y %H:%M:%S %z",
        "%B %d, %Y %H:%M:%S %z",
        "%a, %d-%b-%Y %H:%M:%S GMT%z",
    ],
)
def test_spellings_give_pythons_times(spelling):
    rng = np.random.default_rng(0)
    zone = timezone(-timedelta(hours=3, minutes=30))
    times = [datetime.fromtimestamp(s, zone) for s in rng.integers(-(10**10), 10**11, 200).tolist()]
    column = pa.array([time.strftime(spelling) for time in times])
    seconds, instants = read_exact_times(column)
    assert seconds.tolist() == seconds_of(instants).tolist() == [t.timestamp() for t in times]
    assert np.argsort(instants).tolist() == np.argsort(seconds).tolist()
    local = [time.replace(tzinfo=UTC).timestamp() for time in times]
    assert read_times(column, local=True).tolist() == local


@pytest.mark.parametrize(
    "text", ["2024-01-31 18:30 AM", "2024-01-31T18:30+99:99", "30 Feb 2024", "13/13/2024"]
)
def test_an_impossible_time_is_refused(text):
    with pytest.raises(BadValue, match="is not a time"):
        read_times(pa.array([text]))


def test_only_an_ambiguous_date_needs_day_first_and_is_never_skipped(load):
    assert len(set(read_times(pa.array(["13/03/2024", "03/13/2024", "2024-03-13"])))) == 1
    assert read_times(pa.array([1_901_010_200]), local=True) == 1_901_010_200
    files = {"d.csv": "at,y\n13/03/2024,1\n03/04/2024,0\n"}
    with pytest.raises(UserError, match=r"line 3, .*format\.day_first"):
        load(files, "data.on_bad_row=skip", features={"at": {"type": "time", "part": "hour"}})
