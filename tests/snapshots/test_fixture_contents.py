"""Each fixture of format 2 holds the state that it exists to test.

The assertions use the stored keys of format 2, so that no later rename affects them.
"""

import numpy as np
import pytest
from generated_streams import CARD_NUMBER_PREFIX
from stored_data import read_format_2_data

#: In format 2: the kinds of a label model's examples, and the error ratio below which the weekly profile was used.
CONFIRMED, DISMISSED, NORMAL = range(3)
MAX_WEEKLY_ERROR_RATIO = 0.6


def get_open_incidents(name):
    incidents = read_format_2_data(name)["model"]["incidents"]["incidents"]
    return [incident for incident in incidents if incident["announced"]]


@pytest.mark.parametrize(("feature", "is_weekly"), [("visits", False), ("orders", True)])
def test_seasonal_fixture_uses_a_seasonal_profile(feature, is_weekly):
    model = read_format_2_data("seasonal")["model"]
    index = model["context"]["features"]["depth"][0, model["features"].index(feature)] - 1
    profiles = model["context"]["depths"]
    assert index >= 0
    assert profiles["cyclic"][index]
    assert np.isfinite(profiles["cycle.weeks"][index, : 7 * 24]).all()
    error_ratio = profiles["cycle.week_error"][index] / profiles["cycle.day_error"][index]
    assert (error_ratio < MAX_WEEKLY_ERROR_RATIO) == is_weekly


def test_seasonal_fixture_has_an_open_stream_incident():
    assert ("shift", None) in [(incident["kind"], incident["key"]) for incident in get_open_incidents("seasonal")]


def test_series_per_key_fixture_has_a_series_for_each_host():
    context = read_format_2_data("series-per-key")["model"]["context"]
    assert sorted(context["keys"]["names"].values()) == ["host-0", "host-1", "host-2"]
    assert (context["features"]["trace.count"][list(context["keys"]["names"])] > 100).all()


def test_series_per_key_fixture_has_an_open_incident_of_a_host():
    incidents = get_open_incidents("series-per-key")
    assert ("shift", "host-1") in [(incident["kind"], incident["key"]) for incident in incidents]


def test_verdicts_fixture_has_an_open_case_of_a_card():
    assert any(incident["is_case"] and incident["key"] for incident in get_open_incidents("verdicts"))


def test_verdicts_fixture_has_a_label_model_fitted_on_both_labels():
    feedback = read_format_2_data("verdicts")["model"]["feedback"]
    assert set(feedback["marks"]["labels"]) == {True, False}
    assert set(feedback["precedents"]["table"]["kind"]) == {CONFIRMED, DISMISSED, NORMAL}
    assert not feedback["outdated"]
    assert feedback["effects"]["quietened"] > 0


def test_verdicts_fixture_has_a_suppression_rule_in_use():
    feedback = read_format_2_data("verdicts")["model"]["feedback"]
    assert len(feedback["regions"]) == 1
    assert feedback["effects"]["trusted"] > 0


def test_long_vector_fixture_has_a_vector_model_in_an_open_step():
    (space,) = read_format_2_data("long-vector")["model"]["spaces"]
    assert (space["name"], space["learner"]["centers"].shape) == ("embedding", (12, 20))
    assert len(space["waiting"]) == len(space["waiting_ids"]) > 0
    assert space["typical"]


@pytest.mark.parametrize(("name", "phase"), [("cluster", "steady"), ("cluster-warm-up", "warm-up")])
def test_cluster_fixture_has_categories_in_its_phase(name, phase):
    model = read_format_2_data(name)["model"]
    assert (model["alerting"], model["phase"]["type"]) == (False, phase)
    assert (model["features"], model["coded"]) == (["plan", "age", "basket"], 1)
    assert set(model["phase"]["baseline"]["names"].values()) == {"free", "plus", "family", "trial"}


@pytest.mark.parametrize("name", ["cluster", "cluster-warm-up"])
def test_cluster_fixture_has_card_numbers_in_its_typical_records(name):
    typical = read_format_2_data(name)["job"]["journal"]["typical"]
    assert {CARD_NUMBER_PREFIX.encode() in record for records in typical.values() for _, record in records} == {True}


def test_cluster_warm_up_fixture_has_the_schema_inference_buffer():
    assert sum(columns["count"] for columns in read_format_2_data("cluster-warm-up")["job"]["head"]) == 100


def test_cluster_cosine_fixture_clusters_vectors_by_direction():
    stored = read_format_2_data("cluster-cosine")
    assert (stored["model"]["alerting"], stored["model"]["phase"]["type"]) == (False, "steady")
    assert stored["model"]["clusterer"]["params"]["metric"] == "cosine"
    assert (stored["layout"]["vectors"], stored["layout"]["cosine"]) == ({"embedding": 20}, True)
