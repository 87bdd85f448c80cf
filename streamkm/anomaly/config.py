"""The detector's configuration: the user's policy, and the tuned parameters of each component.

docs/detector.md has the formulas. The parameters were chosen on the tuning halves of the benchmarks' data.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import numpy as np
from numpy import ndarray

from streamkm import defaults
from streamkm.anomaly.scoring.combiner import STATISTIC_SCALE
from streamkm.cluster.batch.points import check_count
from streamkm.errors import InputError

AdoptAfter = int | timedelta | Literal["auto"] | None
_DIRECTION_SIGNS = {"up": 1, "down": -1, "both": 0}
#: For one numeric feature: the sign of the changes that matter, or 0 for both, and their minimum size.
FEATURE_FILTER = np.dtype([("direction", np.float64), ("min_change", np.float64)])


@dataclass(frozen=True)
class Policy:
    """The options that may change during a model's life. `CentroidDetector` documents each."""

    alert_rate: float = defaults.ALERT_RATE
    adopt_share: float = defaults.ADOPT_SHARE
    adopt_after: AdoptAfter = defaults.ADOPT_AFTER
    direction: Mapping[Hashable, str] | None = None
    min_change: Mapping[Hashable, float] | None = None
    key_memory: int = defaults.KEY_MEMORY_BYTES

    def __post_init__(self) -> None:
        if not 0 < self.alert_rate <= 0.5:
            raise InputError(f"alert_rate must be above 0 and at most 0.5, not {self.alert_rate!r}")
        if not 0 < self.adopt_share <= 1:
            raise InputError(f"adopt_share must be above 0 and at most 1, not {self.adopt_share!r}")
        if not (self.adopt_after in (None, "auto") or isinstance(self.adopt_after, timedelta)):
            check_count(self.adopt_after, "adopt_after")
        check_count(self.key_memory, "key_memory")
        for name, direction in (self.direction or {}).items():
            if direction not in _DIRECTION_SIGNS:
                raise InputError(f"direction must be up, down or both, not {direction!r} for {name!r}")
        for name, size in (self.min_change or {}).items():
            if not (isinstance(size, int | float) and 0 <= size < math.inf):
                raise InputError(f"min_change must be a number of at least 0, not {size!r} for {name!r}")

    @property
    def threshold(self) -> float:
        """The score above which a record alerts: the surprisal of the combiner's part of the alert rate."""
        return -math.log(self.alert_rate * (1 - PARAMETERS.scoring.exploration_share))

    def build_filters(self, numeric_features: Sequence[Hashable]) -> ndarray:
        """Return a `FEATURE_FILTER` for each of `numeric_features`."""
        filters = np.zeros(len(numeric_features), FEATURE_FILTER)
        filters["direction"] = [_DIRECTION_SIGNS[(self.direction or {}).get(name, "both")] for name in numeric_features]
        filters["min_change"] = [(self.min_change or {}).get(name, 0) for name in numeric_features]
        return filters


@dataclass(frozen=True)
class Tail:
    """How a calibrator extrapolates."""

    probability: float
    """The tail probability beyond which the empirical distribution is replaced by an exponential tail."""
    min_scale: float = 0.05
    """The bounds of that tail's scale: the rise of the statistic for each unit of surprisal."""
    max_scale: float = math.inf
    span: float = 1.0
    """The scale is estimated between the quantiles at half of `probability` and at this multiple of it."""
    far_scale: float = 0.0
    """If positive, the scale beyond the censoring margin. A fixed one keeps ranks consistent over time."""
    max_scale_ratio: float = math.inf
    """The scale is at most this multiple of that just below the tail, which outliers within the tail cannot inflate."""


@dataclass(frozen=True)
class ScoringParameters:
    tail: Tail = Tail(0.005)
    memory: float = 50_000
    """The records over which a calibrator or a series forgets."""
    exploration_share: float = 0.2
    """The part of the alert rate that goes to the largest single term."""
    censoring_margin: float = 4.0
    """A surprisal this far above the threshold is censored, so that an attack cannot raise the threshold."""
    censored_share: float = 0.25
    """Censored values still count up to this share of the alert rate, so that a heavy tail is not lost."""
    provisional_factor: float = 0.65
    """Scales the scores of the warm-up, whose calibration rests on few records."""
    min_relevant_share: float = 0.25
    """An alert is suppressed if the changes that pass `direction` and `min_change` explain less than this."""


@dataclass(frozen=True)
class PopulationParameters:
    tail: Tail = Tail(0.005, 0.1, 0.6, far_scale=0.3, max_scale_ratio=2.5)
    local_mass: float = 0.005
    """The shares of the traffic over which the two distances to measure are averaged."""
    global_mass: float = 0.1
    local_quantile: float = 0.97
    """Each log distance is standardized by its range from the median to this quantile."""
    global_quantile: float = 0.9
    local_weight: float = 5.0
    """The weight of the local distance where records keep close to their centroids."""
    diffuse_range: float = 0.9
    """The range of the local distance at which that weight halves."""
    max_segment_weight: float = 3.0
    """The weight grows by up to this multiple where the traffic has separate, compact segments."""
    segment_range: float = 0.6
    max_remote_share: float = 0.05
    """A first fit omits up to this share of the rows, if their distances are `remote_gap` times those of the rest."""
    remote_gap: float = 1.5
    segment_share: float = 0.025
    """A batch fit takes remote rows as a segment, and gives them centroids, if they exceed this share."""
    detached_z: float = 2.0
    """A group with more than the alert rate is censored if its standardized local distance exceeds this."""
    group_radius: float = 0.6
    """An alert joins a group within this fraction of its distance from normal traffic."""


@dataclass(frozen=True)
class SeriesParameters:
    level_rate: float = 0.5
    """The smoothing factors of the EWMAs."""
    baseline_rate: float = 0.03
    volatility_rate: float = 0.3
    slow_level_rate: float = 0.12
    level_weight: float = 1.3
    """The weights of the coordinates in the distance."""
    residual_weight: float = 1.0
    volatility_weight: float = 1.2
    winsor_limit: float = 3.0
    """The EWMAs of an independent feature take values within this many standard deviations of its forecast."""
    recovery_share: float = 0.25
    """A seasonal forecast undoes its drift in a run of alerts if that would leave this share of a value's error."""
    slow_level_weight: float = 1.0
    hourly_limit: float = 3.0
    """An hour's variance learns a residual of at most this many standard deviations."""
    trend_discount: float = 0.1
    """The level's weight halves when its variance is 3 / `trend_discount` times the residual's, as in a trend."""
    seasonal_gain: float = 0.95
    """A seasonal forecast is used if its mean error is below this multiple of the simpler forecast's."""
    min_relative_spread: float = 0.005
    """A standard deviation is at least this fraction of the mean, so that a constant tolerates rounding."""
    huber_limit: float = 2.0
    """A centroid learns a residual of at most this many median distances."""
    reseed_share: float = 0.1
    """A centroid with less than this share of the mean weight moves to the current record."""
    novelty_unit: float = 0.002
    """The fraction of a feature's range in which novelty is measured."""
    ridge: float = 0.0003
    """The fraction of each variance that is added to the covariance matrix."""
    distance_tail: Tail = Tail(0.005, max_scale=0.2, span=8)
    correlation_tail: Tail = Tail(0.02, max_scale=0.6)
    novelty_tail: Tail = Tail(0.02, 0.15, 0.15)
    hourly_tail: Tail = Tail(0.02, max_scale=0.4)
    relevant_surprisal: float = 4.0
    secondary_weight: float = 0.75
    """The weight of the series terms, beside the population scorer, if its term is `relevant_surprisal`."""
    min_autocorrelation: float = 0.5
    """A feature is autocorrelated above this lag-1 correlation, or above half of it in a regularly sampled source."""
    trend_autocorrelation: float = 0.9
    """Above this, a feature is scored as a series even if most others are independent."""


@dataclass(frozen=True)
class KeyParameters:
    memory: float = 200
    """The records over which a key's moments are averaged."""
    prior_count: float = 3.0
    """The weight of the pooled variance in a key's own, in records."""
    huber_limit: float = 3.0
    """Moments learn a deviation of at most this many standard deviations."""
    key_specific_share: float = 0.2
    """A feature whose variance within keys is below this share of its total is compared with its key alone."""
    evidence_half_life: float = 3.0
    """In usual gaps between a key's records."""
    evidence_reference: float = 2.5
    """A record adds its surprisal above this to its key's evidence, up to `max_evidence`."""
    max_evidence: float = 2.0


@dataclass(frozen=True)
class ChangeParameters:
    reference_margin: float = 1.3
    """The CUSUM's reference value is this far below the threshold."""
    max_increment: float = 3.0
    limit: float = 40.0
    rebaseline_seconds: float = 4 * 3600
    """With `adopt_after="auto"`: the duration of a shift before a rebaseline."""
    rebaseline_record_count: float = 5000
    """The same without event times."""
    series_rebaseline_count: float = 500
    """An autocorrelated series is also rebaselined after this many records."""
    relearning_record_count: float = 128
    """After a rebaseline, a series learns this many records whatever their scores."""
    former_share: float = 0.13
    """The share of a rebaselined model that the earlier traffic keeps, so that its return does not alert."""


@dataclass(frozen=True)
class IncidentParameters:
    opening_score: float = 8.5
    critical_score: float = 14.0
    series_quiet_count: float = 20
    """The records without an alert that close an incident of a series."""
    population_quiet_count: float = 400
    quiet_seconds: float = 1800
    """Any other incident closes after this time without an alert, but within those two counts."""
    silence_gaps: float = 10.0
    """A gap of this many usual gaps is a silence, and closes a case."""
    silence_factor: float = 3.0
    """A silence is also this many times the longest recent gap, and a stuck value the longest run of repeats."""
    stuck_count: float = 24


@dataclass(frozen=True)
class VectorParameters:
    floor_quantile: float = 0.15
    """A distance counts as at least this quantile of the latest, since a small one is no anomaly."""
    trimming_quantile: float = 0.97
    """Vectors beyond this quantile of the latest distances are not learned, unless they are `shift_share` of a step."""
    shift_share: float = 0.35


@dataclass(frozen=True)
class Parameters:
    scoring: ScoringParameters = ScoringParameters()
    population: PopulationParameters = PopulationParameters()
    series: SeriesParameters = SeriesParameters()
    keys: KeyParameters = KeyParameters()
    change: ChangeParameters = ChangeParameters()
    incidents: IncidentParameters = IncidentParameters()
    vectors: VectorParameters = VectorParameters()


PARAMETERS = Parameters()
#: A shift is not rebaselined before this many records, however far apart they are.
_MIN_REBASELINE_RECORD_COUNT = 24


def _build_dtype(values: dict[str, Any]) -> np.dtype:
    return np.dtype([(name, _build_dtype(v) if isinstance(v, dict) else np.float64) for name, v in values.items()])


def _build_row(values: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(_build_row(value) if isinstance(value, dict) else value for value in values.values())


def build_settings(policy: Policy) -> ndarray:
    """Return `PARAMETERS`, and the limits that follow from `policy`, as one record for the kernels."""
    change = PARAMETERS.change
    values = dataclasses.asdict(PARAMETERS)
    values["scoring"]["memory"] = max(PARAMETERS.scoring.memory, 50 / policy.alert_rate)
    for tail in values["scoring"]["tail"], values["population"]["tail"], values["series"]["distance_tail"]:
        tail["probability"] = min(tail["probability"], policy.alert_rate)

    seconds = untimed_count = series_count = timed_count = math.inf
    min_count = 1
    if policy.adopt_after == "auto":
        seconds, min_count = change.rebaseline_seconds, _MIN_REBASELINE_RECORD_COUNT
        untimed_count, series_count = change.rebaseline_record_count, change.series_rebaseline_count
    elif isinstance(policy.adopt_after, timedelta):
        seconds = policy.adopt_after.total_seconds()
    elif policy.adopt_after is not None:
        untimed_count = series_count = timed_count = policy.adopt_after
    share = min(0.95, max(policy.adopt_share, 2 * policy.alert_rate))
    values["combiner_tail"] = values["scoring"]["tail"] | {"min_scale": STATISTIC_SCALE, "max_scale": STATISTIC_SCALE}
    values["policy"] = {
        "alert_rate": policy.alert_rate,
        "threshold": policy.threshold,
        "max_decrement": change.max_increment * share / (1 - share),  # the CUSUM has no drift at `share` alerts
        "rebaseline_seconds": seconds,
        "min_rebaseline_count": min_count,
        "timed_rebaseline_count": timed_count,
        "untimed_rebaseline_count": untimed_count,
        "series_rebaseline_count": series_count,
    }
    return np.array([_build_row(values)], _build_dtype(values))
