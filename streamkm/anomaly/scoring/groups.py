"""Alert groups: leader clustering of the alerts, in scaled units."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from streamkm.kernels.distance import compute_squared_distance
from streamkm.kernels.jit import jit_inline, jit_internal, jit_no_alloc

MAX_GROUP_COUNT = 256
GROUP = np.dtype(
    [
        ("id", np.int64),
        ("alert_count", np.int64),  # 0 in a free row
        ("scatter", np.float64),  # the sum of its alerts' squared distances from its center
        ("first_record", np.int64),
        ("last_record", np.int64),
    ]
)
#: In eviction, each doubling of a group's alerts counts as if it had been seen this many records later.
_RETENTION_PER_DOUBLING = 20_000
_MIN_DETACHED_COUNT = 4
#: Near normal traffic, the radius is up to this fraction of the distance from it, and this many usual distances.
_MAX_RADIUS_FRACTION = 0.9
_MIN_RADIUS_IN_USUAL_DISTANCES = 1.5


class Groups(NamedTuple):
    centers: ndarray
    table: ndarray  # of GROUP
    next_id: ndarray  # one element

    @classmethod
    def empty(cls, column_count: int, first_id: int = 1) -> Groups:
        centers = np.full((MAX_GROUP_COUNT, column_count), np.nan)
        return cls(centers, np.zeros(MAX_GROUP_COUNT, GROUP), np.array([first_id], np.int64))

    def describe(self) -> list[dict[str, Any]]:
        """Return the groups, largest first, with their centers in scaled units."""
        return [
            {
                "id": int(row["id"]),
                "alerts": int(row["alert_count"]),
                "first": int(row["first_record"]),
                "last": int(row["last_record"]),
                "scatter": float(row["scatter"]),
                "center": self.centers[index].copy(),
            }
            for index in np.argsort(-self.table["alert_count"], kind="stable")
            if (row := self.table[index])["alert_count"]
        ]


@jit_internal
def assign_group(groups: Groups, z: ndarray, i: int, result: Any, levels: Any, number: int, settings: Any) -> int:
    """Add alert `i`, which is record `number`, to the largest group in its radius or a new one. Return its row."""
    distance = np.exp(result.local_distance)
    usual_distance = np.exp(levels.local_median + levels.local_range)
    radius = min(_MAX_RADIUS_FRACTION * distance, _MIN_RADIUS_IN_USUAL_DISTANCES * usual_distance)
    radius = max(radius, settings.population.group_radius * distance, usual_distance / 2)
    table = groups.table
    index = count = 0
    square = 0.0
    for candidate in range(len(table)):
        if table[candidate].alert_count > count:
            candidate_square = compute_squared_distance(z, i, groups.centers, candidate)
            if candidate_square <= radius * radius:
                index, count, square = candidate, table[candidate].alert_count, candidate_square
    if not count:
        lowest_priority = np.inf
        for candidate in range(len(table)):
            priority = table[candidate].last_record + _RETENTION_PER_DOUBLING * np.log2(table[candidate].alert_count)
            if priority < lowest_priority:
                index, lowest_priority = candidate, priority
        table[index].id = groups.next_id[0]
        table[index].first_record = number
        table[index].scatter = 0.0
        groups.next_id[0] += 1
    group = table[index]
    group.alert_count = count + 1
    group.scatter += square * count / (count + 1)
    group.last_record = number
    for j in range(z.shape[1]):
        center = groups.centers[index, j]
        if not count or center != center:
            groups.centers[index, j] = z[i, j]
        elif z[i, j] == z[i, j]:
            groups.centers[index, j] = center + (z[i, j] - center) / (count + 1)
    return index


@jit_inline
def is_detached(group: Any, result: Any, levels: Any, settings: Any) -> bool:
    """Return whether an alert is far from every centroid, and in a `group` that alone exceeds the alert rate."""
    expected_count = settings.policy.alert_rate * (group.last_record - group.first_record)
    is_far = result.local_distance > levels.local_median + settings.population.detached_z * levels.local_range
    return is_far and group.alert_count > _MIN_DETACHED_COUNT + expected_count


@jit_no_alloc
def assign_groups(groups: Groups, z: ndarray, results: ndarray, levels: ndarray, settings: ndarray) -> None:
    for i in range(len(z)):
        results[i].group = groups.table[assign_group(groups, z, i, results[i], levels[0], i, settings[0])].id
