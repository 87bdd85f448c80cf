"""The input records of the snapshot scenarios. The fixtures were written from them, so they must never change."""

import math
import random

HOUR = 3600
DAY = 24 * HOUR
#: A Monday at 00:00 UTC.
START_TIME = 1_699_833_600
#: Every value of the field `card_number` starts with this.
CARD_NUMBER_PREFIX = "4929 5501"


def generate_payments(record_count):
    """Yield payments of three clusters. After the first 1,000, every 50th has an outlying amount."""
    rng = random.Random(0)
    when = 1_700_000_000
    for i in range(record_count):
        amount, age = rng.choice([(20, 30), (90, 45), (50, 70)])
        when += rng.randint(1, 80)
        yield {
            "id": f"p{i}",
            "when": when,
            "amount": round(rng.gauss(900 if i > 1000 and i % 50 == 0 else amount, 5), 2),
            "age": round(rng.gauss(age, 3), 1),
            "channel": rng.choices(["shop", "web", "phone"], [30, 20, 1])[0],
            "present": rng.choice(["True", "False"]),
        }


def generate_seasonal_metrics(record_count, shift_indexes):
    """Yield hourly metrics: `visits` has a daily cycle, `orders` a weekly one, and `latency` a level shift."""
    rng = random.Random(1)
    for i in range(record_count):
        daily_cycle = math.sin(2 * math.pi * i / 24)
        is_weekend = i // 24 % 7 >= 5
        yield {
            "id": f"m{i}",
            "when": START_TIME + i * HOUR,
            "visits": round(rng.gauss(500 + 200 * daily_cycle, 4), 1),
            "orders": round(rng.gauss(30 if is_weekend else 90 + 40 * daily_cycle, 1), 1),
            "latency": round(rng.gauss(80 if i in shift_indexes else 20, 1), 2),
        }


def generate_host_metrics(record_count, shift_indexes):
    """Yield one record a minute from each of three hosts. The `load` of `host-1` has a level shift."""
    rng = random.Random(2)
    deviations = [0.0] * 3
    for i in range(record_count):
        minute, host = divmod(i, 3)
        deviations[host] = 0.9 * deviations[host] + rng.gauss(0, 0.5)
        shift = 40 if host == 1 and i in shift_indexes else 0
        yield {
            "id": f"h{i}",
            "when": START_TIME + 60 * minute,
            "host": f"host-{host}",
            "load": round(20 + 25 * host + deviations[host] + shift, 2),
        }


def generate_card_payments(record_count):
    """Yield payments of 60 cards. After the first 600, outliers of three kinds recur."""
    rng = random.Random(3)
    when = START_TIME
    for i in range(record_count):
        card = rng.randrange(60)
        when += 1 + round(rng.expovariate(1 / 60))
        amount, distance = (20 + card) * rng.lognormvariate(0, 0.1), rng.gauss(10, 2)
        match i % 60 if i > 600 else None:
            case 10:
                amount = rng.gauss(3000, 50)
            case 30:
                distance = rng.gauss(900, 10)
            case 50:
                distance = rng.gauss(-400, 5)
        yield {
            "id": f"p{i}",
            "when": when,
            "card": f"card-{card}",
            "amount": round(amount, 2),
            "distance": round(distance, 1),
            "channel": rng.choice(["shop", "web"]),
        }


def generate_embeddings(record_count):
    """Yield vectors of 20 dimensions from three topics. After the first 600, every 70th is from none."""
    rng = random.Random(4)
    topics = [[rng.gauss(0, 1) for _ in range(20)] for _ in range(3)]
    for i in range(record_count):
        noise = 2.0 if i > 600 and i % 70 == 0 else 0.2
        yield {"id": f"d{i}", "embedding": [round(rng.gauss(mean, noise), 1) for mean in rng.choice(topics)]}


def generate_customers(record_count):
    """Yield customers of three segments, with a category and an invented `card_number` that is not a feature."""
    rng = random.Random(5)
    for i in range(record_count):
        age, basket, plan = rng.choice([(25, 30, "free"), (45, 120, "plus"), (65, 50, "family")])
        yield {
            "id": f"c{i}",
            "age": round(rng.gauss(age, 2), 1),
            "basket": round(rng.gauss(basket, 4), 2),
            "plan": plan if rng.random() < 0.9 else "trial",
            "card_number": f"{CARD_NUMBER_PREFIX} {rng.randrange(10_000):04} {rng.randrange(10_000):04}",
        }
