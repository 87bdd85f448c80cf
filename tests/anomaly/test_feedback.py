"""Suppression of alert groups (`trust`), and labels on alerts (`mark`)."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from harness import serialize_model
from reference import sample_blobs

from streamkm import CentroidDetector, InputError
from streamkm.anomaly.feedback import examples
from streamkm.schema.records import Records


def learn_and_get_alerts(detector, rows):
    """Score and learn `rows`. Return whether each one alerted."""
    score_batch = detector._model.feed(Records(rows))
    return score_batch.anomalies


def make_frame(rows):
    return pd.DataFrame(rows, columns=list("abc"))


def test_trust_suppresses_only_the_range_of_the_group(rng):
    amounts = rng.lognormal(3, 0.5, (40_000, 1))
    amounts[2000::400, 0] = 1250 + rng.exponential(500, 95)
    amounts[30_001::250, 0] = rng.uniform(300, 1200, 40)
    amounts[35_003] = 1e6
    control = CentroidDetector()
    control.learn_many(amounts[:30_000])
    detector = copy.deepcopy(control)
    for group in control.groups:
        if group["center"][0] > 1250:
            detector.trust(group["id"])
    test_rows = amounts[30_000:]
    is_control_alert, is_alert = learn_and_get_alerts(control, test_rows), learn_and_get_alerts(detector, test_rows)
    is_trusted = (test_rows[:, 0] > 1250) & (test_rows[:, 0] < 1e5)
    assert is_control_alert[is_trusted].all()
    assert is_alert[is_trusted].mean() < 0.15
    assert is_alert[is_control_alert & (test_rows[:, 0] > 300) & ~is_trusted].all()
    assert is_alert[test_rows[:, 0] > 300].sum() > 40
    assert max(center[0] for center in detector.centers.values()) < 300


GROUP_INDICES = np.arange(3000, 20_000, 50)


def make_detector_with_group(rng):
    """Return a detector trained on the first half of 20,000 rows, those rows, and the largest alert group id."""
    rows, detector = sample_blobs(rng, 20_000, d=20)[0], CentroidDetector()
    rows[GROUP_INDICES] = rng.normal(80, 1, (len(GROUP_INDICES), 20))
    detector.learn_many(rows[:10_000])
    return detector, rows, detector.groups[0]["id"]


@pytest.fixture(params=[True, False], ids=["bounds from alerts", "bounds from center"])
def trusted_group(rng, request):
    """A restored detector with a trusted group, its rows, the group id, and the alerts in the second half."""
    detector, rows, group_id = make_detector_with_group(rng)
    if not request.param:
        detector._model.feedback.alerts.clear()
    detector.trust(group_id)
    detector = pickle.loads(pickle.dumps(detector))
    assert detector.groups[0]["trusted"]
    return detector, rows, group_id, learn_and_get_alerts(detector, rows[10_000:])


def test_trust_suppresses_a_high_dimensional_group(trusted_group, request):
    detector, _, _, is_alert = trusted_group
    max_alert_share = 0.05 if "from alerts" in request.node.name else 0.3
    assert is_alert[GROUP_INDICES[GROUP_INDICES >= 10_000] - 10_000].mean() < max_alert_share
    assert detector.classify(detector.score_many(np.array([[-80.0] * 20, [50.0] * 20, [80.0] * 19 + [200]]))).all()


def test_undoing_trust_restores_alerts(trusted_group):
    detector, rows, group_id, _ = trusted_group
    detector.trust(group_id, undo=True)
    assert detector.classify(detector.score_many(rows[GROUP_INDICES])).all()
    with pytest.raises(InputError, match="is not trusted"):
        detector.trust(group_id, undo=True)


def test_trusting_an_unknown_group_raises(rng):
    detector, _, group_id = make_detector_with_group(rng)
    with pytest.raises(InputError, match=f"no alert group 9999; the largest are: {group_id}"):
        detector.trust(9999)


@pytest.fixture
def labeling_data(rng):
    """A detector, benign records that alert, and malicious records that mostly do not."""
    detector = CentroidDetector()
    detector.learn_many(make_frame(rng.normal(size=(10_000, 3))))
    benign, malicious = (make_frame(rng.normal(center, 0.15, (60, 3))) for center in ([9, 0, 0], [0, 2.3, 2.3]))
    return detector, benign, malicious


@pytest.mark.parametrize("mislabeled_indices", [(), (3, 17, 22)], ids=["correct labels", "10% mislabeled"])
def test_labels_affect_only_similar_records(rng, labeling_data, mislabeled_indices):
    detector, benign, malicious = labeling_data
    other_outliers = make_frame([[-9, 0, 0], [9, 9, 0], [30, 0, 0], [9, 0, 5]])
    test_frames = benign[30:], malicious[30:], other_outliers, make_frame(rng.normal(size=(5000, 3)))

    def compute_alert_shares():
        return [detector.classify(detector.score_many(frame)).mean() for frame in test_frames]

    assert compute_alert_shares()[0] == 1
    assert compute_alert_shares()[1] < 0.5
    for frame, label in (benign, False), (malicious, True):
        for index, record in enumerate(frame[:30].to_dict("records")):
            detector.mark(record, label != (index in mislabeled_indices))
    assert compute_alert_shares() == [0, pytest.approx(1, abs=0.2), 1, pytest.approx(0.007, abs=0.006)]
    for frame in benign, malicious:
        record = frame.iloc[-1].to_dict()
        assert detector.score_one(record) == pickle.loads(pickle.dumps(detector)).score_many(frame).iloc[-1]


def test_only_the_last_label_of_a_record_counts(labeling_data):
    detector, benign, _ = labeling_data
    record = benign.iloc[0].to_dict()
    detector.learn_one(record)
    labeled_once = copy.deepcopy(detector)
    unlabeled_score = detector.score_one(record)
    labeled_once.mark(record, False)
    outcomes = [detector.mark(record, label) for label in (True, True, False, False)]
    assert outcomes == ["confirmed", "repeated", "replaced", "repeated"]
    assert detector.score_one(record) == labeled_once.score_one(record) == unlabeled_score


def test_label_for_an_unknown_alert_id_is_reported(labeling_data):
    detector, _, _ = labeling_data
    assert detector.mark("0123abcd", True) == "unknown"


def test_label_storage_is_bounded(rng, labeling_data, monkeypatch):
    monkeypatch.setattr(examples, "MAX_LABEL_COUNT", 5)
    detector, benign, _ = labeling_data
    detector._model.feedback.alerts.max_count = 50
    sizes = []
    for iteration in range(2):
        detector.learn_many(make_frame(rng.normal(size=(20_000, 3))))
        for index, record in enumerate(benign[30 * iteration :][:30].to_dict("records")):
            detector.mark(record, False)
            detector.mark(f"{iteration}-{index}", True)
        feedback = pickle.loads(pickle.dumps(detector))._model.feedback
        sizes.append((len(feedback.alerts.raw), len(feedback.labels.raw), len(feedback.labels.early_labels)))
    assert sizes == [(50, 5, 5)] * 2
    assert serialize_model(pickle.loads(pickle.dumps(detector))) == serialize_model(detector)
