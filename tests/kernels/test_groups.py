"""The leader clustering of alerts, against a reference that keeps every member."""

import numpy as np
import pytest

from streamkm.anomaly.config import PARAMETERS, Policy, build_settings
from streamkm.anomaly.results import RESULT
from streamkm.anomaly.scoring.distance_to_measure import DISTANCE_LEVELS
from streamkm.anomaly.scoring.groups import MAX_GROUP_COUNT, Groups, assign_groups


def group_alerts(points):
    """Group the scaled `points`, with normal traffic at the origin and a usual distance of 1. Return groups and ids."""
    points = np.array(points, float)
    groups, results = Groups.empty(points.shape[1]), np.zeros(len(points), RESULT)
    results["local_distance"] = np.log(np.linalg.norm(points, axis=1))
    assign_groups(groups, points, results, np.zeros(1, DISTANCE_LEVELS), build_settings(Policy()))
    return groups, results["group"]


def compute_reference_ids(points):
    members, ids = [], []
    for point in points:
        distance = np.linalg.norm(point)
        radius = max(PARAMETERS.population.group_radius * distance, min(0.9 * distance, 1.5), 0.5)
        in_range = [i for i, group in enumerate(members) if np.linalg.norm(point - np.mean(group, axis=0)) <= radius]
        index = max(in_range, key=lambda i: len(members[i]), default=len(members))
        if index == len(members):
            members.append([])
        members[index].append(point)
        ids.append(index + 1)
    return ids


@pytest.fixture
def points(rng):
    return rng.normal(size=(200, 3)) * rng.choice([1, 10], (200, 1))


def test_group_ids_match_the_reference(points):
    assert group_alerts(points)[1].tolist() == compute_reference_ids(points)


def test_group_statistics_are_those_of_its_members(points):
    groups, ids = group_alerts(points)
    assert len(groups.describe()) == ids.max()
    for group in groups.describe():
        indexes = np.flatnonzero(ids == group["id"])
        assert (group["alerts"], group["first"], group["last"]) == (len(indexes), indexes[0], indexes[-1])
        np.testing.assert_allclose(group["center"], points[indexes].mean(axis=0))
        assert group["scatter"] == pytest.approx(len(indexes) * points[indexes].var(axis=0).sum())


def test_full_group_table_evicts_small_old_groups():
    distant_points = 100 * np.eye(MAX_GROUP_COUNT + 50)
    groups = group_alerts(distant_points[[0, 1, 1, *range(1, len(distant_points))]])[0]
    retained_ids = {group["id"] for group in groups.describe()}
    assert (len(retained_ids), retained_ids & {1, 2, 3}) == (MAX_GROUP_COUNT, {2})
