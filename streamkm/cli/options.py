"""Every option, declared once for the command line, the config file and the docs."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from streamkm import defaults
from streamkm.errors import UsageError
from streamkm.schema.names import split_items

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_MIN_BYTE_COUNT = 10_000


def _show_default(value: object) -> Parameter:
    """Show `value` as the default in the help. The field's own default can stay None, which means "not given"."""
    return Parameter(show_default=lambda _: value)


@Parameter(name="*", group="Input")
@dataclass(frozen=True)
class InputOptions:
    features: str | None = None
    """Comma-separated feature fields. By default, the numeric fields except counters, codes, labels and timestamps."""
    exclude: str | None = None
    """Comma-separated fields to omit from the model, and from all output except `--rejects`."""
    categorical: str | None = None
    """Comma-separated text or code fields to use as categorical features."""
    id: str | None = None
    """The field that identifies a record. By default `id` if it exists, else the row number or Kafka position."""
    time: str | None = None
    """The event time field, or `DATE,TIME` for two fields. By default, the only field with increasing dates."""
    key: str | None = None
    """The field that identifies a record's card or host, or several such as `host,metric`. Each key has a history."""
    timezone: str | None = None
    """The zone of daily cycles and of times without an offset, such as `Europe/Berlin`."""
    time_format: str | None = None
    """The time format, if it cannot be inferred: a pattern such as `%d/%m/%Y`, or `epoch` or `spreadsheet`."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, if it cannot be inferred from the first records."""
    delimiter: str | None = None
    """The CSV delimiter, if it is not a comma, semicolon, tab or pipe."""
    header_line: int | None = None
    """The line number of the CSV header, or 0 for no header. By default it is inferred."""
    encoding: str | None = None
    """The text encoding, if it is not UTF-8."""
    missing: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    """Comma-separated numbers or strings that denote a missing value, such as `-200,ERR`."""
    max_rejects: float | None = None
    """Stop if more than this fraction of the last 1,000 records is rejected. By default, a run continues past them."""

    def __post_init__(self) -> None:
        if self.delimiter is not None and (
            len(self.delimiter_character or "") != 1 or self.delimiter in '"\r\n' or not self.delimiter.isascii()
        ):
            raise UsageError(
                f"--delimiter must be one ASCII character other than a quote or a newline, not {self.delimiter!r}"
            )
        if not 0 <= (self.max_rejects or 0) <= 1:
            raise UsageError(f"--max-rejects must be between 0 and 1, not {self.max_rejects}")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise UsageError(f"--encoding {self.encoding!r} is not a known text encoding") from None

    @property
    def delimiter_character(self) -> str | None:
        return "\t" if self.delimiter in ("\\t", "tab") else self.delimiter


@Parameter(name="*", group="Model")
@dataclass(frozen=True)
class ClusterOptions:
    """None means the value in the snapshot if there is one, and otherwise the default."""

    k: Annotated[str | None, Parameter(name=["--clusters", "-k"]), _show_default(defaults.N_CLUSTERS)] = None
    """The number of clusters, or `auto` to estimate it."""
    metric: Annotated[Literal["euclidean", "cosine"] | None, _show_default("euclidean")] = None
    """The distance metric for vectors. Cosine distance ignores their norms."""
    algorithm: Annotated[Literal["minibatch", "sgd", "isodata"] | None, _show_default("minibatch")] = None
    """The clustering algorithm."""
    half_life: Annotated[str | None, _show_default(defaults.HALF_LIFE)] = None
    """The age at which a record's weight has halved: a record count, a duration such as `6h`, or `inf`."""
    seed: Annotated[int | None, _show_default(defaults.SEED)] = None
    """The random seed."""


@Parameter(name="*", group="Model")
@dataclass(frozen=True)
class DetectorOptions(ClusterOptions):
    alert_rate: Annotated[float | None, _show_default(defaults.ALERT_RATE)] = None
    """The target false positive rate: the fraction of normal records that may alert."""
    adopt_share: Annotated[float | None, _show_default(defaults.ADOPT_SHARE)] = None
    """The fraction of alerting records that counts as a shift."""
    adopt_after: Annotated[str | None, _show_default(defaults.ADOPT_AFTER)] = None
    """When a persistent change becomes the baseline: after a record count, a duration such as `6h`, or `never`."""
    direction: str | None = None
    """Features that alert only on an increase or only on a decrease, as in `errors:up,sales:down`."""
    min_change: str | None = None
    """The minimum change of a feature that can alert, in that feature's units, as in `cpu:5,latency:20`."""
    key_memory: Annotated[str | None, _show_default("1GB")] = None
    """The memory limit for per-key state. Above it, the least recently seen keys are evicted."""


@Parameter(name="*", group="Kafka")
@dataclass(frozen=True)
class KafkaOptions:
    kafka_client: Literal["kafka-python", "confluent"] = "kafka-python"
    """The client library."""
    kafka_config: Path | None = None
    """A client.properties file with TLS and SASL settings."""
    schema_registry: str | None = None
    """The URL of the schema registry, for Avro and Protobuf."""
    start: Literal["earliest", "latest"] = "earliest"
    """The initial offset in a topic that has no saved offsets."""


@Parameter(name="*", group="Output")
@dataclass(frozen=True)
class CommonOutputOptions:
    output: str | None = None
    """The destination of every record's cluster and score: a path, `-` or a Kafka URL."""
    events: str | None = None
    """The destination of drift and model change events: a path, `-`, a Kafka URL or a webhook."""
    rejects: str | None = None
    """The destination of invalid records: a path, `-` or a Kafka URL. By default they are logged."""
    with_record: bool = False
    """Include the input record in each row of `--output`."""
    overwrite: bool = False
    """Replace output files that no run with this state wrote."""


@Parameter(name="*", group="Output")
@dataclass(frozen=True)
class OutputOptions(CommonOutputOptions):
    alerts: str | None = "-"
    """The destination of alerts: a path, `-`, a Kafka URL or a webhook."""
    incidents: str | None = None
    """The destination of each incident's opening, updates and closing: a path, `-`, a Kafka URL or a webhook."""


@Parameter(name="*", group="Runtime")
@dataclass(frozen=True)
class RuntimeOptions:
    state: Path | None = None
    """The directory for snapshots. A rerun resumes from the newest one."""
    snapshot_every: Annotated[str | None, _show_default(f"{defaults.SNAPSHOT_INTERVAL_SECONDS}s")] = None
    """The snapshot interval: a record count or a duration. With --exactly-once the default is `1s`."""
    feedback: str | None = None
    """A file or a Kafka URL with analysts' verdicts, each an `alert_id` and a `label` that is true or false."""
    metrics: str | None = None
    """`[HOST:]PORT` for /metrics, /healthz and /readyz. The host is loopback by default."""
    no_learn: bool = False
    """Score with the newest model in --state, which stays read-only. On Kafka, such replicas share the partitions."""
    follow: bool = False
    """Wait for more lines at the end of a file, and follow its rotation."""
    until_end: bool = False
    """Stop at the end offsets that the topics had when the run started."""
    exactly_once: bool = False
    """Write to Kafka in transactions, so that `read_committed` consumers see each result once."""
    skip_lost: bool = False
    """Skip Kafka records that retention deleted before they were read, and log each gap."""
    reset_source: bool = False
    """Discard the saved source positions, and keep the model."""


def parse_count_or_duration(option: str, text: str) -> tuple[float, bool]:
    """Parse `text`, the value of `option`. Return a positive record count and False, or seconds and True."""
    match = re.fullmatch(r"(\d[\d_]*\.?\d*(?:e\d{1,2})?|inf)\s*([a-z]*)", text.strip().lower())
    if match is None or match[2] not in ("", *_SECONDS_PER_UNIT) or not (number := float(match[1].replace("_", ""))):
        raise UsageError(f"{option} must be a positive record count or a duration such as 30s, 5m or 6h, not {text!r}")
    return number * _SECONDS_PER_UNIT.get(match[2], 1), bool(match[2])


def parse_byte_count(option: str, text: str) -> int:
    """Parse `text`, the value of `option`, as a size with an optional decimal or binary prefix."""
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    size = match and float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    if not size or size < _MIN_BYTE_COUNT:
        raise UsageError(f"{option} must be a size of at least 10kB, such as 500MB or 2GB, not {text!r}")
    return int(size)


def parse_list(text: str | None) -> list[str]:
    """Split `text` at commas. An item that contains a comma must be in double quotes."""
    return list(filter(None, split_items(text or "")))
