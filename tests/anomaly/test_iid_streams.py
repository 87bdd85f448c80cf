"""Streams of independent records: the alert rate, attacks, rebaselining and drift."""

import numpy as np
import pytest
from reference import compute_squared_distances, sample_blobs

from streamkm import ISODATA, CentroidDetector
from streamkm.schema.records import Records


def learn_and_get_groups(detector, rows):
    """Score and learn `rows` as the pipeline does. Return each row's alert group id, which is negative for no alert."""
    detector._inputs.decode_many(rows, widen=True)
    detector._model.extend_features(detector.features)
    return np.array([alert.group if alert else -1 for alert in detector._model.feed(Records(rows)).alerts])


def get_events(detector, event_type):
    return [event for event in detector.events if event["type"] == event_type]


DISTRIBUTIONS = {
    "normal": lambda rng, n: rng.normal(size=(n, 30)),
    "blobs": lambda rng, n: sample_blobs(rng, n, d=2)[0],
    "student": lambda rng, n: rng.standard_t(2.5, (n, 6)),
    "lognormal": lambda rng, n: rng.lognormal(0, 1.5, (n, 4)),
    "correlated": lambda rng, n: rng.normal(size=(n, 2)) @ rng.normal(size=(2, 20)) + rng.normal(0, 0.1, (n, 20)),
    "sparse": lambda rng, n: rng.exponential(size=(n, 12)) * (rng.random((n, 12)) < np.geomspace(0.002, 1, 12)),
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("alert_rate", [0.001, 0.005, 0.05])
def test_normal_traffic_alerts_at_the_configured_rate(request, rng, distribution, alert_rate):
    if alert_rate == 0.001 and distribution in ("lognormal", "sparse"):
        request.applymarker(pytest.mark.xfail(strict=True, reason="the far tail of skewed data alerts too rarely"))
    rows = DISTRIBUTIONS[distribution](rng, int(max(20_000, 100 / alert_rate)))
    is_alert = learn_and_get_groups(CentroidDetector(alert_rate=alert_rate), rows) > 0
    assert alert_rate / 1.5 < is_alert[1000:].mean() < alert_rate * 1.5


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_million_stationary_records_raise_at_most_one_drift_event(rng, distribution):
    detector = CentroidDetector()
    detector.learn_many(DISTRIBUTIONS[distribution](rng, 1_000_000))
    assert len(get_events(detector, "drift")) <= 1
    assert get_events(detector, "adopt") == []


def inject_attack(rng, rows, start, share=0.05):
    """Replace `share` of `rows` from index `start` with a tight, remote cluster. Return the mask of those rows."""
    is_attack = (rng.random(len(rows)) < share) & (np.arange(len(rows)) >= start)
    rows[is_attack] = rng.normal(80, 0.3, (is_attack.sum(), rows.shape[1]))
    return is_attack


@pytest.fixture(scope="module", params=[None, ISODATA(6, 5000)], ids=["default", "ISODATA"])
def attacked_detector(request):
    """A detector that was reseeded during an attack, its input rows, the attack mask, and each row's alert group."""
    rng = np.random.default_rng(0)
    rows, detector = sample_blobs(rng, 55_000)[0], CentroidDetector(request.param)
    is_attack = inject_attack(rng, rows, 5000)
    group_ids = learn_and_get_groups(detector, rows[:30_000])
    detector.reseed()
    return detector, rows, is_attack, np.append(group_ids, learn_and_get_groups(detector, rows[30_000:]))


def test_attack_forms_one_alert_group(attacked_detector):
    detector, _, is_attack, group_ids = attacked_detector
    assert set(group_ids[is_attack]) == {detector.groups[0]["id"]}
    assert detector.groups[0]["center"][0] == pytest.approx(80, abs=0.1)


def test_attack_does_not_change_the_alert_rate_of_normal_records(attacked_detector):
    _, _, is_attack, group_ids = attacked_detector
    assert 0.0033 < (group_ids[~is_attack] > 0)[5000:].mean() < 0.0075


def test_attack_gets_no_centroid(attacked_detector):
    detector, rows, is_attack, _ = attacked_detector
    centers = np.array([list(center.values()) for center in detector.centers.values()])
    assert compute_squared_distances(rows[is_attack][:1], centers).min() > 50**2


def test_slow_drift_causes_no_alert_storm(rng):
    rows = sample_blobs(rng, 100_000)[0] + np.linspace(0, 10, 100_000)[:, None]
    is_alert = learn_and_get_groups(CentroidDetector(), rows) > 0
    assert is_alert.reshape(20, -1).mean(axis=1).max() < 0.03


@pytest.mark.parametrize("shift", [15, 1e4])
def test_lasting_shift_is_rebaselined_beside_an_attack(rng, shift):
    rows, detector = sample_blobs(rng, 50_000)[0], CentroidDetector()
    rows[20_000:] -= shift
    is_attack = inject_attack(rng, rows, 5000)
    is_alert = learn_and_get_groups(detector, rows) > 0
    assert is_alert[20_000:21_000].mean() > 0.5
    assert any(20_000 < event["records"] <= 22_000 for event in get_events(detector, "drift"))
    assert {20_000 < event["records"] <= 30_000 for event in get_events(detector, "adopt")} == {True}
    assert is_alert[30_000:][~is_attack[30_000:]].mean() < 0.01
    # From as far as 1e4, the attack cannot be told from the former traffic, which stays normal.
    assert is_alert[is_attack & (np.arange(len(rows)) < (50_000 if shift == 15 else 25_000))].mean() > 0.99
    assert detector.cluster_ids == list(range(48))


@pytest.mark.parametrize(
    ("options", "burst_length"), [({}, 450), ({"adopt_after": 5000}, 3000), ({"adopt_after": None}, 20_000)]
)
def test_burst_shorter_than_adopt_after_alerts_throughout(rng, options, burst_length):
    rows, detector = rng.normal(size=(35_000, 3)), CentroidDetector(**options)
    burst = slice(10_000, 10_000 + burst_length)
    rows[burst] += 50
    assert (learn_and_get_groups(detector, rows)[burst] > 0).all()
    assert get_events(detector, "adopt") == []


#: For each type of drift, the share of each of six clusters after it. Before it, the first five have equal shares.
SHARES_AFTER_DRIFT = {
    "mean": [0.2] * 5 + [0],
    "share": [0.35] + [0.1625] * 4 + [0],
    "new cluster": [0.18] * 5 + [0.1],
}


@pytest.mark.parametrize("d", [2, 8, 30])
@pytest.mark.parametrize("drift_type", SHARES_AFTER_DRIFT)
def test_drift_is_detected_within_2000_records(rng, d, drift_type):
    _, _, centers = sample_blobs(rng, 1, d, k=6)
    labels = np.append(rng.integers(5, size=20_000), rng.choice(6, 2000, p=SHARES_AFTER_DRIFT[drift_type]))
    rows, detector = centers[labels] + rng.normal(size=(22_000, d)), CentroidDetector()
    rows[20_000:, 1] += (labels[20_000:] == 0) * (drift_type == "mean")
    detector.learn_many(rows)
    (event,) = get_events(detector, "drift")
    assert event["records"] > 20_000
    assert event["records"] in [reseed["records"] for reseed in get_events(detector, "reseed")]
    assert drift_type != "mean" or event["features"][0] == 1
    drifted_label = 5 if drift_type == "new cluster" else 0
    assert set(event["clusters"]) & set(detector.predict_many(rows[labels == drifted_label]))


def test_attack_near_a_broad_segment_is_not_learned(rng):
    segment_medians = np.array([[30, 8, 3, 20], [80, 2, 200, 90], [400, 1, 900, 240]])
    rows = segment_medians[rng.choice(3, 50_000, p=[0.6, 0.3, 0.1])] * rng.lognormal(0, 0.3, (50_000, 4))
    is_attack = (rng.random(50_000) < 0.05) & (np.arange(50_000) > 8000)
    rows[is_attack] = [950, 22, 3000, 2] * rng.lognormal(0, 0.03, (is_attack.sum(), 4))
    assert (learn_and_get_groups(CentroidDetector(), rows)[is_attack] > 0).mean() > 0.99


@pytest.mark.parametrize("distribution", ["30 normal features", "heavy tail"])
def test_attack_in_a_single_feature_is_not_learned(rng, distribution):
    rows = rng.lognormal(3, 1, (30_000, 3)) if distribution == "heavy tail" else rng.normal(size=(30_000, 30))
    is_attack = (rng.random(30_000) < 0.05) & (np.arange(30_000) > 4000)
    rows[is_attack] = np.median(rows, axis=0) + rng.normal(0, 0.1, (is_attack.sum(), rows.shape[1]))
    rows[is_attack, 0] += 5000 if distribution == "heavy tail" else 10
    assert (learn_and_get_groups(CentroidDetector(), rows)[is_attack] > 0).mean() > 0.99


def test_small_learned_shift_emits_one_adopt_event(rng):
    rows, detector = rng.normal(size=(20_000, 4)), CentroidDetector()
    rows[8000:, 0] += 5
    assert (learn_and_get_groups(detector, rows)[18_000:] > 0).mean() < 0.01
    assert len(get_events(detector, "adopt")) == 1
