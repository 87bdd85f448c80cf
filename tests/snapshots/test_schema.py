"""A snapshot whose content differs from the stored schema is neither loaded nor written."""

import contextlib
import functools
import operator

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from scenarios import FORMAT_DIRECTORIES, read_fixture
from stored_data import convert_to_plain_data, decode_data
from streamkm_connectors.protocols import Columns, PendingRecords

from streamkm import MiniBatchKMeans, SnapshotError, load
from streamkm.anomaly.incidents.incident import Trigger
from streamkm.checkpoint import container, feedback, files, stored
from streamkm.checkpoint.jobs import build_job_snapshot, decode_job
from streamkm.checkpoint.validation import validate_arrays

FIXTURE_NAMES = ["verdicts", "warming-up", "series-per-key", "long-vector", "cluster-warm-up", "ISODATA", "SGDKMeans"]
#: The maps and rows whose keys are data rather than schema, by the last two keys of their paths.
DATA_MAPS = {
    *[("events", key) for key in ("recent", "counts")],
    ("keys", "names"),
    *[("incidents", key) for key in ("rows", "unsent_rows", "opened_counts", "reasons", "levels")],
    *[("labels", key) for key in ("early_labels", "outcome_counts")],
    ("feedback", "suppressed_counts"),
    *[("schema", key) for key in ("omitted", "vector_lengths", "units", "error_tokens")],
    *[("statistics", key) for key in ("typical_records", "key_alerts", "shards")],
    *[("job", key) for key in ("sources", "sinks")],
    *[("inference_sample", key) for key in ("errors", "decimal_marks")],
    *[(parent, "category_names") for parent in ("recent", "kmeans")],
    ("spaces", "typical_ids"),
    ("monitor", "missing_run_lengths"),
    ("recent_alerts", "reasons"),
}


def load_job(name):
    return decode_job(read_fixture(FORMAT_DIRECTORIES[-1], name))


@pytest.fixture(scope="module")
def snapshots():
    """Snapshots in the current format that together contain every stored struct."""
    job = load_job("cluster-warm-up")
    job.inference_sample = [
        Columns({"age": pa.array(["30"])}, record_count=1, pending=PendingRecords(["in.csv:1"], [b"{}"], ""))
    ]
    sparse_model = MiniBatchKMeans(2, sparse=True)
    sparse_model.learn_one({"word": 1.0})
    fixtures = [container.decode(read_fixture(FORMAT_DIRECTORIES[-1], name)) for name in FIXTURE_NAMES]
    detector_job = load_job("verdicts")
    detector_job.detector.incidents.suspected_gap = Trigger(1300, "p1300", 1.7e9), False
    return [*fixtures, build_job_snapshot(job), build_job_snapshot(detector_job), sparse_model._build_snapshot()]


def iter_stored_objects(value, path=()):
    """Yield the path and the data of each struct and table. Of a collection, only the first element is visited."""
    if tuple(key for key in path if isinstance(key, str))[-2:] in DATA_MAPS:
        return
    if isinstance(value, list):
        for element in value[:1]:
            yield from iter_stored_objects(element, (*path, 0))
    elif isinstance(value, dict):
        yield path, value
        for key, child in list(value.items()):
            yield from iter_stored_objects(child, (*path, key))


def iter_distinct_objects(snapshots):
    """Yield the plain data of a snapshot, a path and the object there, once for each path and set of keys."""
    visited = set()
    for data in map(convert_to_plain_data, snapshots):
        for path, stored_object in iter_stored_objects(data):
            if (path, *stored_object) not in visited:
                visited.add((path, *stored_object))
                yield data, path, stored_object


@contextlib.contextmanager
def replace_items(stored_object, items):
    original_items = dict(stored_object)
    stored_object.clear()
    stored_object.update(items)
    yield
    stored_object.clear()
    stored_object.update(original_items)


def assert_refused(data, path):
    """Assert that decoding `data` raises an error that names every key in `path`."""
    with pytest.raises(SnapshotError) as error:
        decode_data(data)
    assert [key for key in path if isinstance(key, str) and key not in str(error.value)] == []


def collect_struct_types(value):
    if isinstance(value, msgspec.Struct):
        return {type(value)} | collect_struct_types(msgspec.structs.astuple(value))
    elements = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return functools.reduce(operator.or_, map(collect_struct_types, elements), set())


def test_snapshots_under_test_contain_every_struct(snapshots):
    assert collect_struct_types(snapshots) == set(stored.base.Struct.__subclasses__())


def test_no_stored_field_has_a_default():
    fields = [field for struct in stored.base.Struct.__subclasses__() for field in msgspec.structs.fields(struct)]
    assert [field.name for field in fields if not field.required] == []


def test_every_missing_key_is_refused(snapshots):
    key_count = 0
    for data, path, stored_object in iter_distinct_objects(snapshots):
        for key in list(stored_object):
            with replace_items(stored_object, {name: value for name, value in stored_object.items() if name != key}):
                assert_refused(data, (*path, key))
            key_count += 1
    assert key_count > 500


def test_unknown_key_is_refused_in_every_object(snapshots):
    for data, path, stored_object in iter_distinct_objects(snapshots):
        with replace_items(stored_object, stored_object | {"unexpected": np.zeros(1)}):
            assert_refused(data, (*path, "unexpected"))


@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda array: np.zeros(array.shape, np.uint16), id="dtype"),
        pytest.param(lambda array: array[..., None], id="dimension-count"),
    ],
)
def test_every_array_of_the_wrong_type_is_refused(snapshots, corrupt):
    for data, path, stored_object in iter_distinct_objects(snapshots):
        for key in [key for key, value in stored_object.items() if isinstance(value, np.ndarray)]:
            with replace_items(stored_object, stored_object | {key: corrupt(stored_object[key])}):
                assert_refused(data, (*path, key))


@pytest.mark.parametrize(
    ("path", "corrupt"),
    [
        ("model.keys.series.trackers.mean", lambda column: column[:, :-1]),
        ("model.keys.series.rows.pace.first_gaps", lambda column: column[..., :-1]),
        ("model.keys.series.rows.pace", lambda table: table["usual_gap"]),
        ("model.keys.keys.count", lambda column: column[:-1]),
        ("model.keys.keys.count", lambda column: column.tolist()),
        ("model.keys.keys.count", lambda column: None),
        ("model.keys.seen", lambda table: {name: column[:-1] for name, column in table.items()}),
        ("model.population.clusters.recent.raw", lambda array: array[:-1]),
        ("model.population.clusters.recent.raw", lambda array: array[:, :-1]),
        ("model.population.clusters.kmeans.learner.weights", lambda array: array[:-1]),
        ("model.population.policy.alert_rate", str),
        ("model.population.clusters.kmeans.center", lambda array: None),
        ("job.salt", lambda salt: salt.hex()),
    ],
)
def test_value_of_the_wrong_length_or_type_is_refused(snapshots, path, corrupt):
    data = convert_to_plain_data(snapshots[0])
    *parent_keys, key = path.split(".")
    parent = functools.reduce(operator.getitem, parent_keys, data)
    parent[key] = corrupt(parent[key])
    with pytest.raises(SnapshotError, match=rf"at `\$\.{path}"):
        decode_data(data)


def test_invalid_estimator_parameter_is_refused(tmp_path):
    snapshot = MiniBatchKMeans()._build_snapshot()
    snapshot.model.estimator.params["n_clusters"] = "eight"
    files.save(snapshot, tmp_path / "model.skm")
    with pytest.raises(SnapshotError, match=r"`params` for MiniBatchKMeans.*n_clusters"):
        load(tmp_path / "model.skm")


@pytest.mark.parametrize(
    ("change_fields", "message"),
    [
        pytest.param(lambda fields: [*fields, ("added", "f8")], "unknown column `added`", id="added"),
        pytest.param(lambda fields: fields[:-1], "missing column", id="removed"),
        pytest.param(lambda fields: [(fields[0][0], "i1"), *fields[1:]], "got an array of int8", id="retyped"),
    ],
)
def test_live_dtype_that_differs_from_the_schema_is_not_saved(change_fields, message):
    job = load_job("verdicts")
    labels = job.detector.feedback.labels
    labels.examples = np.zeros(len(labels.examples), change_fields(labels.examples.dtype.descr))
    with pytest.raises(SnapshotError, match=rf"cannot save.*{message}.*\$\.model\.feedback\.labels\.examples"):
        build_job_snapshot(job)


def test_live_dtype_with_an_undeclared_field_is_not_loaded(monkeypatch):
    monkeypatch.setattr(feedback, "EXAMPLE", np.dtype([*feedback.EXAMPLE.descr, ("added", "f8")]))
    with pytest.raises(SnapshotError, match="missing column `added`"):
        load_job("verdicts")


def test_array_field_without_a_declaration_is_an_error():
    class Undeclared(msgspec.Struct):
        values: np.ndarray | None

    with pytest.raises(TypeError, match=r"Undeclared\.values"):
        validate_arrays(Undeclared(None))


def test_key_table_is_saved_from_its_own_memory():
    job = load_job("verdicts")
    stored_keys = build_job_snapshot(job).model.keys
    tables = stored_keys.keys, stored_keys.moments, stored_keys.seen
    for table, records in zip(tables, job.detector.keys.table.get_rows(), strict=True):
        assert all(np.shares_memory(column, records) for column in table.values())
