"""Event time: the stream's watermark, and the pace and weekly schedule from which a silence is known."""

from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.kernels.jit import jit_inline, jit_internal, jit_no_alloc

DAY_SECONDS = 86_400
SCHEDULE_SLOT_SECONDS = 900
_DAY_SLOT_COUNT = DAY_SECONDS // SCHEDULE_SLOT_SECONDS
WEEK_SLOT_COUNT = 7 * _DAY_SLOT_COUNT
#: The usual gap starts as the median of this many.
FIRST_GAP_COUNT = 9

#: The gaps between the records of the stream, or of one series.
PACE = np.dtype(
    [
        ("gap_count", np.int64),  # of the gaps that are not 0
        ("usual_gap", np.float64),  # an EWMA with clipped steps
        ("longest_gap", np.float64),  # decayed
        ("regular_share", np.float64),  # of the records whose gap was near the usual one
        ("age", np.float64),  # the sum of the gaps
        ("schedule_slot", np.int64),  # of the last record
        ("first_gaps", np.float32, (FIRST_GAP_COUNT,)),
        ("schedule", np.uint8, (WEEK_SLOT_COUNT,)),  # how often each slot has had records: 1 to 255, or 0 if unknown
    ],
    align=True,
)
WATERMARK = np.dtype(
    [
        ("time", np.float64),  # NaN before the first event time
        ("utc_offset", np.float64),
        ("peak", np.float64),  # its value before it last moved back, or NaN
        ("peak_record_count", np.int64),  # the stream's record count then
        ("elapsed", np.float64),  # the sum of its advances, in which a silence counts as one usual gap
        ("skipped", np.float64),  # the part of its advances that `elapsed` leaves out
        ("run_length", np.int64),  # the consecutive records far ahead of it or, if negative, far behind it
        ("run_time", np.float64),  # the earliest time in that run
        ("late_count", np.int64),
        ("early_count", np.int64),
        ("silence_start", np.float64),  # of the silence that was found last
    ],
    align=True,
)
#: The outcomes of `advance_watermark`: a jump ahead that further records must confirm, and a confirmed silence.
NO_GAP, GAP_SUSPECTED, SILENCE_CONFIRMED = range(3)

MIN_SILENCE_SECONDS = 10.0
#: A gap within this fraction of the usual one is regular, and a source with this share of those is regularly sampled.
REGULAR_TOLERANCE = 0.25
REGULAR_SHARE = 0.8
_PACE_MEMORY = 64
#: The longest gap decays over about a month.
_LONGEST_GAP_MEMORY_SECONDS = 30 * DAY_SECONDS
#: A source that has had fewer records, and is not this many times as old as a gap, may just not have shown it yet.
_ESTABLISHED_RECORD_COUNT = 512
_ESTABLISHED_AGE_FACTOR = 4
#: The schedule explains gaps from this length on.
_MIN_SCHEDULED_GAP = 4 * SCHEDULE_SLOT_SECONDS
_ACTIVE_LEVEL = 128
_MAX_LEVEL = 255


@jit_inline
def get_silence_limit(pace: Any, settings: Any) -> float:
    """Return the longest gap that is no silence. It is infinite until the pace is known."""
    if pace.gap_count < FIRST_GAP_COUNT:
        return np.inf
    usual_limit = settings.incidents.silence_gaps * pace.usual_gap
    return max(MIN_SILENCE_SECONDS, usual_limit, settings.incidents.silence_factor * pace.longest_gap)


@jit_inline
def is_regular(pace: Any) -> bool:
    return pace.regular_share > REGULAR_SHARE


@jit_internal
def count_active_seconds(pace: Any, local_start: float, gap: float) -> float:
    """Return the part of a gap in which the source usually sends. An unknown slot takes that of an earlier day."""
    if gap > 2 * WEEK_SLOT_COUNT * SCHEDULE_SLOT_SECONDS:
        return gap
    first_slot = int(local_start // SCHEDULE_SLOT_SECONDS) + 1
    for slot in range(first_slot, int((local_start + gap) // SCHEDULE_SLOT_SECONDS)):
        for day in range(7):
            level = pace.schedule[(slot - day * _DAY_SLOT_COUNT) % WEEK_SLOT_COUNT]
            if level:
                gap -= SCHEDULE_SLOT_SECONDS * (level < _ACTIVE_LEVEL)
                break
    return gap


@jit_internal
def add_gap(pace: Any, local_start: float, gap: float, record_count: int, settings: Any) -> bool:
    """Learn a `gap` that began at `local_start`. Return whether it was a silence."""
    is_near = abs(gap - pace.usual_gap) < REGULAR_TOLERANCE * pace.usual_gap
    pace.regular_share += (is_near - pace.regular_share) / _PACE_MEMORY * (1 + 3 * (pace.gap_count < _PACE_MEMORY))
    if gap <= 0:
        return False
    if pace.gap_count < FIRST_GAP_COUNT:
        index = pace.gap_count
        while index and pace.first_gaps[index - 1] > gap:
            pace.first_gaps[index] = pace.first_gaps[index - 1]
            index -= 1
        pace.first_gaps[index] = gap
        pace.usual_gap = pace.first_gaps[pace.gap_count // 2]
        pace.gap_count += 1
        return False

    limit = get_silence_limit(pace, settings)
    slot = int((local_start + gap) // SCHEDULE_SLOT_SECONDS)
    learned_gap = gap
    is_silence = False
    if gap > limit:
        active_gap = count_active_seconds(pace, local_start, gap)
        is_established = record_count >= _ESTABLISHED_RECORD_COUNT or pace.age > _ESTABLISHED_AGE_FACTOR * gap
        is_silence = is_established and active_gap > limit
        # A silence teaches only the limit, so a gap must recur to become usual.
        learned_gap = min(active_gap, limit) if is_established or gap > _MIN_SCHEDULED_GAP else gap
        if _MIN_SCHEDULED_GAP < gap < WEEK_SLOT_COUNT * SCHEDULE_SLOT_SECONDS:
            for empty_slot in range(int(local_start // SCHEDULE_SLOT_SECONDS) + 1, slot):
                level = pace.schedule[empty_slot % WEEK_SLOT_COUNT]
                pace.schedule[empty_slot % WEEK_SLOT_COUNT] = max(1, 3 * level // 5)
    if slot != pace.schedule_slot:
        pace.schedule_slot = slot
        level = pace.schedule[slot % WEEK_SLOT_COUNT]
        pace.schedule[slot % WEEK_SLOT_COUNT] = (level + _MAX_LEVEL + 1) // 2 if level else _MAX_LEVEL
    decay = 1 - min(gap, pace.usual_gap) / _LONGEST_GAP_MEMORY_SECONDS
    pace.longest_gap = max(pace.longest_gap * decay, learned_gap)
    pace.usual_gap += min(gap - pace.usual_gap, pace.usual_gap) / _PACE_MEMORY
    pace.gap_count += 1
    pace.age += gap
    return is_silence


@jit_internal
def advance_watermark(
    watermark: Any, pace: Any, time: float, utc_offset: float, record_count: int, run_limit: int, settings: Any
) -> int:
    """Take one event time. The watermark follows a jump in either direction only after `run_limit` records in a row."""
    gap = time - watermark.time
    limit = get_silence_limit(pace, settings)
    if gap != gap:
        watermark.time = time
        watermark.utc_offset = utc_offset
        return NO_GAP
    if abs(gap) > limit:
        sign = 1 if gap > 0 else -1
        is_new_run = watermark.run_length * sign <= 0
        if is_new_run:
            watermark.early_count += max(watermark.run_length, 0)
        watermark.run_length = sign if is_new_run else watermark.run_length + sign
        watermark.run_time = time if is_new_run else min(time, watermark.run_time)
        watermark.late_count += gap < 0
        if abs(watermark.run_length) < run_limit:
            return GAP_SUSPECTED if is_new_run and gap > 0 else NO_GAP
        watermark.run_length = 0
        if gap < 0:  # a backfill, or the watermark was wrong
            watermark.peak = watermark.peak if watermark.peak > watermark.time else watermark.time
            watermark.peak_record_count = record_count
            watermark.time = time
            return NO_GAP
        if watermark.time < watermark.peak < watermark.run_time + limit:  # the end of a backfill
            watermark.late_count += record_count - watermark.peak_record_count - run_limit
            watermark.time = watermark.peak
        gap = watermark.run_time - watermark.time
        time = time if time - watermark.run_time <= limit else watermark.run_time
    watermark.early_count += max(watermark.run_length, 0)
    watermark.run_length = 0

    start = watermark.time
    is_silence = add_gap(pace, start + watermark.utc_offset, gap, record_count, settings)
    if time > start:
        advance = min(time - start, pace.usual_gap) if is_silence or limit == np.inf else time - start
        watermark.elapsed += advance
        watermark.skipped += time - start - advance if is_silence else 0.0
    if time > start or limit == np.inf:  # until the pace is known, a wrong time must not hold the watermark
        watermark.time = time
        watermark.utc_offset = utc_offset
    if is_silence:
        watermark.silence_start = start
    return SILENCE_CONFIRMED if is_silence else NO_GAP


@jit_no_alloc
def is_silent_after(watermarks: ndarray, paces: ndarray, seconds: float, settings: ndarray) -> bool:
    """Return whether the stream is silent if it has no record for `seconds` after its watermark."""
    local_start = watermarks[0].time + watermarks[0].utc_offset
    limit = get_silence_limit(paces[0], settings[0])
    return seconds > limit and count_active_seconds(paces[0], local_start, seconds) > limit
