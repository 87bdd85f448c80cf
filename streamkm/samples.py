"""Synthetic streams for the demo, the walk-throughs and the examples. Each is deterministic for a given `seed`."""

import itertools
import math
import random
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

Record = dict[str, Any]
_START_TIME = datetime(2026, 3, 2, tzinfo=UTC)

_CARD_COUNT = 500
#: For each channel: its relative frequency, and its median amount as a multiple of the card's base amount.
_CHANNELS = {"shop": (6, 1), "web": (3, 2), "travel": (1, 4)}
#: The number of payments before the first possible card theft, and the mean number between two thefts.
_FRAUD_FREE_PAYMENT_COUNT = 10_000
_MEAN_THEFT_INTERVAL = 1000
_FRAUDS_PER_THEFT = 6
#: One payment in this many is an annual insurance premium, which is large but legitimate.
_MEAN_PREMIUM_INTERVAL = 400

#: For each host: its requests per second at noon, and its mean latency in milliseconds.
_HOSTS = {"web-1": (900, 40), "web-2": (850, 42), "api-1": (300, 110), "db-1": (2000, 6), "cache-1": (5000, 1.5)}
_SAMPLING_INTERVAL_MINUTES = 5
_DAY_COUNT = 10
#: For each injected fault: the host, the start day and hour, and the duration in hours.
FAULTS = {
    "request rate drops to the nightly level": ("web-2", 7, 12, 2),
    "latency doubles permanently": ("db-1", 8, 9, math.inf),
    "latency gauge is stuck": ("api-1", 9, 3, 6),
    "host stops reporting": ("cache-1", 9, 19, math.inf),
}
#: For each customer segment: its share, and its mean basket value, monthly visits and days since the last visit.
_SEGMENTS = (0.55, (25, 2, 20)), (0.3, (40, 12, 3)), (0.12, (180, 4, 9)), (0.03, (600, 20, 2))


def _format_timestamp(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"


def generate_payments(seed: int = 0) -> Iterator[tuple[Record, bool]]:
    """Yield an infinite stream of `(payment, is_fraud)`. Each card has a base amount, and some cards are stolen."""
    rng = random.Random(seed)
    base_amounts = [rng.lognormvariate(3.3, 0.5) for _ in range(_CARD_COUNT)]
    pending_fraud_cards: list[int] = []
    time = _START_TIME
    for index in itertools.count():
        time += timedelta(minutes=rng.expovariate(1))
        if index >= _FRAUD_FREE_PAYMENT_COUNT and rng.random() < 1 / _MEAN_THEFT_INTERVAL:
            pending_fraud_cards += [rng.randrange(_CARD_COUNT)] * _FRAUDS_PER_THEFT
        is_fraud = bool(pending_fraud_cards) and rng.random() < 0.05
        card = pending_fraud_cards.pop() if is_fraud else rng.randrange(_CARD_COUNT)
        (channel,) = rng.choices(list(_CHANNELS), [frequency for frequency, _ in _CHANNELS.values()])
        amount = base_amounts[card] * _CHANNELS[channel][1] * rng.lognormvariate(0, 0.4)
        if is_fraud:
            channel = "web"
            amount = rng.uniform(300, 700)
        elif rng.random() < 1 / _MEAN_PREMIUM_INTERVAL:
            channel = "shop"
            amount = rng.gauss(1200, 30)
        payment = {
            "id": index,
            "time": _format_timestamp(time),
            "card": f"c{card:03}",
            "channel": channel,
            "amount": round(amount, 2),
        }
        yield payment, is_fraud


def compute_fault_start(day: int, hour: int) -> datetime:
    """Return the time of `hour` on the zero-based `day` of the host metrics."""
    return _START_TIME + timedelta(days=day, hours=hour)


def generate_host_metrics(seed: int = 0) -> Iterator[Record]:
    """Yield ten days of request rate, with a daily cycle, and latency for five hosts. `FAULTS` affect the last days."""
    rng = random.Random(seed)
    for minute in range(0, _DAY_COUNT * 24 * 60, _SAMPLING_INTERVAL_MINUTES):
        time = _START_TIME + timedelta(minutes=minute)
        relative_load = 0.6 - 0.4 * math.cos(2 * math.pi * minute / (24 * 60))
        for host, (peak_requests, mean_latency) in _HOSTS.items():
            has_request_drop, has_double_latency, has_stuck_gauge, is_offline = (
                host == fault_host
                and 0 <= (time - compute_fault_start(day, hour)) / timedelta(hours=1) < duration_hours
                for fault_host, day, hour, duration_hours in FAULTS.values()
            )
            requests = peak_requests * rng.gauss(0.2 if has_request_drop else relative_load, 0.015)
            latency = mean_latency * (1 if has_stuck_gauge else rng.gauss(2 if has_double_latency else 1, 0.05))
            if not is_offline:
                timestamp = _format_timestamp(time)
                yield {"time": timestamp, "host": host, "requests": round(requests), "latency": round(latency, 3)}


def generate_customers(seed: int = 0) -> Iterator[Record]:
    """Yield an infinite stream of customers from four segments."""
    rng = random.Random(seed)
    for index in itertools.count():
        (segment_means,) = rng.choices([means for _, means in _SEGMENTS], [share for share, _ in _SEGMENTS])
        values = (round(mean * rng.gauss(1, 0.12), 1) for mean in segment_means)
        yield {"id": f"u{index}", **dict(zip(["basket", "visits", "days_away"], values, strict=True))}
