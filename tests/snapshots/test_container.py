import dataclasses
import tracemalloc

import numpy as np
import pytest
from harness import serialize_model
from reference import sample_blobs

from streamkm import CentroidDetector, SnapshotError, load
from streamkm.anomaly.feedback.feedback import Feedback
from streamkm.checkpoint import container, files


def test_arrays_of_any_size_and_layout_come_back(rng):
    arrays = [
        rng.random((3, 2)),
        rng.random((999, 31)).T,
        rng.random(70_001) < 0.5,
        np.empty((0, 4)),
        np.arange(50_000),
    ]
    for found, expected in zip(container.decode_plain(container.encode(arrays)), arrays, strict=True):
        assert (found.dtype, found.flags.writeable) == (expected.dtype, True)
        np.testing.assert_array_equal(found, expected)


def test_a_large_array_is_saved_with_no_copy_and_does_not_keep_the_file_in_memory(tmp_path):
    table = np.ones(4_000_000)
    tracemalloc.start()
    files.write_atomically(tmp_path / "large", container.Encoded({"table": table}))
    saving = tracemalloc.get_traced_memory()[1]
    found = container.decode_plain(np.fromfile(tmp_path / "large", np.uint8).data)["table"]
    reading = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (found.sum(), found.flags.aligned) == (len(table), True)
    assert saving < table.nbytes / 100
    assert reading < table.nbytes * 1.01


def test_a_new_attribute_of_a_live_class_changes_no_snapshot(rng, tmp_path, monkeypatch):
    detector = CentroidDetector()
    detector.learn_many(sample_blobs(rng, 2000)[0])
    detector.save(tmp_path / "model")
    wider = dataclasses.make_dataclass("Feedback", [("note", str, "new")], bases=(Feedback,))
    monkeypatch.setattr("streamkm.checkpoint.feedback.Feedback", wider)
    assert serialize_model(load(tmp_path / "model")) == serialize_model(detector)


def test_content_of_the_wrong_shape_is_named(tmp_path):
    files.write_atomically(tmp_path / "model", container.Encoded({"model": {"type": "detector"}}))
    with pytest.raises(SnapshotError, match=r"not a valid snapshot of format 3.*`is_masked` - at `\$\.model`"):
        load(tmp_path / "model")
