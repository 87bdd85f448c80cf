"""The suggestion of `--key` for a long-format table."""

import itertools
import logging
from datetime import UTC, datetime

import numpy as np
import pytest
from streamkm_connectors.iterables import batch_of

from streamkm.schema.inference_buffer import SchemaInferenceBuffer
from streamkm.schema.options import SchemaOptions

START = 1_772_409_600
RECORD_COUNT = 512


def format_time(seconds):
    return datetime.fromtimestamp(START + seconds, UTC).isoformat()


def build_table(host_count=4, metric_count=3, jitter=0):
    rng = np.random.default_rng(0)
    cells = itertools.product(range(RECORD_COUNT), range(host_count), range(metric_count))
    return [
        {
            "at": format_time(60 * step + jitter * host),
            "site": f"s{host % 2}",
            "unit": f"u{metric % 2}",
            "p": f"h{host}",
            "q": f"m{metric}",
            "trace": f"t{rng.integers(10**9)}",
            "v": round(rng.normal(50, 5), 2),
        }
        for step, host, metric in itertools.islice(cells, RECORD_COUNT)
    ]


def build_payments(card_count, get_time):
    rng = np.random.default_rng(0)
    return [
        {
            "at": format_time(get_time(seconds, index)),
            "card": f"c{rng.integers(card_count)}",
            "shop": f"s{rng.integers(17)}",
            "channel": "web" if rng.random() < 0.95 else "app",
            "amount": round(rng.lognormal(3), 2),
        }
        for index, seconds in enumerate(np.sort(rng.uniform(0, 5 * 86_400, RECORD_COUNT)).tolist())
    ]


@pytest.fixture
def get_suggestions(caplog):
    """A function that returns the options that are suggested for some records."""

    def read_records(records, **options):
        caplog.set_level(logging.INFO, "streamkm")
        buffer = SchemaInferenceBuffer(
            SchemaOptions(**options), [], None, lambda each, batch: each.build_block(batch, 0)
        )
        while records:
            count = buffer.remaining_capacity
            buffer.add(batch_of(records[:count]))
            records = records[count:]
        buffer.flush()
        return [message.partition(" give ")[2] for message in caplog.messages if "long-format" in message]

    return read_records


@pytest.mark.parametrize(
    ("table", "options", "expected"),
    [
        ({}, {}, "--key p,q"),
        ({}, {"key": "p"}, "--key p,q"),
        ({}, {"key": "q"}, "--key p,q"),
        ({"jitter": 2}, {}, "--key p,q"),
        ({"host_count": 1}, {}, "--key q"),
        ({"host_count": 100}, {}, "--key p,q"),
        ({"host_count": 200}, {"time": "at"}, "--key p,q"),
        ({"host_count": 200}, {}, "--key p,q --time at"),
    ],
)
def test_long_format_gets_one_suggestion(get_suggestions, table, options, expected):
    assert get_suggestions(build_table(**table), **options) == [expected]


def test_suggestion_is_quoted_for_the_shell(get_suggestions):
    records = [{"a,b" if name == "q" else name: value for name, value in each.items()} for each in build_table()]
    assert get_suggestions(records) == ["--key 'p,\"a,b\"'"]


def test_lost_records_do_not_hide_the_series(get_suggestions):
    assert get_suggestions([each for index, each in enumerate(build_table()) if index % 23]) == ["--key p,q"]


@pytest.mark.parametrize("options", [{"key": "p,q"}, {"clustering": True}, {"exclude": ["q"]}])
def test_no_suggestion_if_no_option_would_help(get_suggestions, options):
    assert get_suggestions(build_table(), **options) == []


def test_no_suggestion_for_wide_metrics(get_suggestions):
    assert get_suggestions([each | {"w": each["v"] * 1.5} for each in build_table()]) == []


@pytest.mark.parametrize("card_count", [3, 20, 300])
@pytest.mark.parametrize(
    "get_time",
    [lambda time, _: time, lambda time, _: time // 86_400 * 86_400, lambda _, index: 60 * index, lambda *_: 0],
    ids=["random", "dates", "even", "one date"],
)
@pytest.mark.parametrize("key", [None, "card"])
def test_no_suggestion_for_payments(get_suggestions, card_count, get_time, key):
    assert get_suggestions(build_payments(card_count, get_time), key=key) == []
