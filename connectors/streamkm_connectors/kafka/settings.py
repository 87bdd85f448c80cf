"""Parses Kafka URLs, and the connection settings in a Java-style client.properties file."""

import logging
import os
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import jproperties

from streamkm_connectors.errors import UsageError
from streamkm_connectors.kafka.oauth import OAuthClient
from streamkm_connectors.kafka.tls import PropertyReader, TlsConfig
from streamkm_connectors.web import is_http_url

log = logging.getLogger(__name__)

_URL_PATTERN = re.compile(r"kafka://(?P<servers>[^/@\s]+)/(?P<topics>[\w.-]+(,[\w.-]+)*)/?")
_VARIABLE_PATTERN = re.compile(r"\$\{(?:env:)?(\w+)\}")
_JAAS_OPTION_PATTERN = re.compile(r"""(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^\s;]+))""")
_PASSWORD_MECHANISMS = "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"
_SASL_MECHANISMS = *_PASSWORD_MECHANISMS, "OAUTHBEARER", "AWS_MSK_IAM"
_SECURITY_PROTOCOLS = "PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"
#: Azure drops a connection after four idle minutes, without notifying either end.
_DEFAULT_MAX_IDLE_MS = 180_000


def parse_url(url: str) -> tuple[str, list[str]]:
    """Return the bootstrap servers and the distinct topic names of a `kafka://` URL."""
    match = _URL_PATTERN.fullmatch(url)
    if match is None:  # the message omits the URL, which may contain a password
        raise UsageError("a Kafka URL has the form kafka://host:port/topic; credentials belong in --kafka-config")
    return match["servers"], list(dict.fromkeys(match["topics"].split(",")))


@dataclass(frozen=True)
class KafkaSettings:
    client_name: str = "kafka-python"
    security_protocol: str = "PLAINTEXT"
    sasl_mechanism: str | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    oauth: OAuthClient | None = None
    tls: TlsConfig = field(default_factory=TlsConfig)
    max_idle_ms: int = _DEFAULT_MAX_IDLE_MS
    request_timeout_ms: int = 60_000
    group_id: str | None = None
    client_id: str = "streamkm"
    compression_type: str | None = None
    registry_url: str | None = field(default=None, repr=False)
    registry_user_info: str | None = field(default=None, repr=False)
    registry_tls: TlsConfig | None = None

    @property
    def uses_sasl(self) -> bool:
        return self.security_protocol in ("SASL_PLAINTEXT", "SASL_SSL")

    @property
    def uses_tls(self) -> bool:
        return self.security_protocol in ("SSL", "SASL_SSL")


def read_settings(path: Path | None, client_name: str) -> KafkaSettings:
    """Read the properties file at `path`, in which keys have the Java client's names or librdkafka's.

    `${NAME}` and `${env:NAME}` expand to an environment variable.
    """
    if path is None:
        return KafkaSettings(client_name)
    properties = jproperties.Properties()
    try:
        properties.load(path.read_bytes(), "utf-8")
    except jproperties.PropertyError, UnicodeError:
        raise UsageError(f"{path} is not a UTF-8 properties file") from None
    unread_properties = {key: value.strip() for key, value in properties.properties.items()}

    def expand_variables(text: str) -> str:
        unset_names = [name for name in _VARIABLE_PATTERN.findall(text) if name not in os.environ]
        if unset_names:
            raise UsageError(f"{path} references the environment variable {unset_names[0]}, which is not set")
        return _VARIABLE_PATTERN.sub(lambda match: os.environ[match[1]], text)

    def pop_property(*keys: str) -> str | None:
        values = [unread_properties.pop(key) for key in keys if key in unread_properties]
        return expand_variables(values[0]) if values else None

    def pop_milliseconds(key: str, default: int) -> int:
        text = pop_property(key) or str(default)
        if not text.isdecimal():
            raise UsageError(f"{path}: {key} must be an integer number of milliseconds")
        return int(text)

    jaas_config = unread_properties.pop("sasl.jaas.config", "")
    jaas_options = {
        name: expand_variables(re.sub(r"\\(.)", r"\1", double_quoted) or single_quoted or unquoted)
        for name, double_quoted, single_quoted, unquoted in _JAAS_OPTION_PATTERN.findall(jaas_config)
    }
    compression_type = pop_property("compression.type")
    settings = KafkaSettings(
        client_name,
        security_protocol=(pop_property("security.protocol") or "PLAINTEXT").upper(),
        sasl_mechanism=(pop_property("sasl.mechanism", "sasl.mechanisms") or "").upper() or None,
        username=pop_property("sasl.username") or jaas_options.get("username"),
        password=pop_property("sasl.password") or jaas_options.get("password"),
        oauth=_build_oauth_client(pop_property, jaas_options),
        tls=TlsConfig.from_properties(pop_property),
        max_idle_ms=pop_milliseconds("connections.max.idle.ms", _DEFAULT_MAX_IDLE_MS),
        request_timeout_ms=pop_milliseconds("request.timeout.ms", KafkaSettings.request_timeout_ms),
        group_id=pop_property("group.id"),
        client_id=pop_property("client.id") or "streamkm",
        compression_type=None if compression_type == "none" else compression_type,
        registry_url=pop_property("schema.registry.url"),
        registry_user_info=pop_property("basic.auth.user.info", "schema.registry.basic.auth.user.info"),
        registry_tls=TlsConfig.from_properties(lambda *keys: pop_property(*(f"schema.registry.{key}" for key in keys))),
    )
    if settings.security_protocol not in _SECURITY_PROTOCOLS:
        raise UsageError(f"{path}: security.protocol must be one of {', '.join(_SECURITY_PROTOCOLS)}")
    if settings.uses_sasl:
        _validate_sasl_settings(settings, path)
    ignored_keys = [
        key for key in unread_properties if re.fullmatch(r"[a-z]+(\.[a-z]+)+", key) and not key.endswith("store.type")
    ]
    if ignored_keys:
        log.info("%s: ignoring %s", path, ", ".join(ignored_keys))
    return settings


def _build_oauth_client(pop_property: PropertyReader, jaas_options: dict[str, str]) -> OAuthClient | None:
    """Return an OAuth client, or None unless the endpoint, the client id and the client secret are all set."""
    endpoint_url = pop_property("sasl.oauthbearer.token.endpoint.url")
    client_id = pop_property("sasl.oauthbearer.client.id", "sasl.oauthbearer.client.credentials.client.id")
    client_id = client_id or jaas_options.get("clientId")
    secret = pop_property("sasl.oauthbearer.client.secret", "sasl.oauthbearer.client.credentials.client.secret")
    secret = secret or jaas_options.get("clientSecret")
    pairs = [pair.partition("=") for pair in (pop_property("sasl.oauthbearer.extensions") or "").split(",") if pair]
    extensions = {key.strip(): value.strip() for key, _, value in pairs}
    extensions |= {
        key.removeprefix("extension_"): value for key, value in jaas_options.items() if key.startswith("extension_")
    }
    scope = pop_property("sasl.oauthbearer.scope") or jaas_options.get("scope")
    pop_property("sasl.oauthbearer.method")  # so that it is not logged as ignored
    if not (endpoint_url and client_id and secret):
        return None
    return OAuthClient(endpoint_url, client_id, secret, scope, extensions)


def _validate_sasl_settings(settings: KafkaSettings, path: Path) -> None:
    mechanism = settings.sasl_mechanism
    if mechanism not in _SASL_MECHANISMS:
        raise UsageError(f"{path}: with SASL, sasl.mechanism must be one of {', '.join(_SASL_MECHANISMS)}")
    if mechanism in _PASSWORD_MECHANISMS and not (settings.username and settings.password):
        raise UsageError(f"{path}: {mechanism} requires a user name and a password")
    if mechanism == "OAUTHBEARER" and not (settings.oauth and is_http_url(settings.oauth.endpoint_url)):
        raise UsageError(
            f"{path}: OAUTHBEARER requires sasl.oauthbearer.token.endpoint.url, a client id and a client secret"
        )
    if mechanism == "AWS_MSK_IAM" and (settings.client_name == "confluent" or not find_spec("botocore")):
        raise UsageError(f"{path}: AWS_MSK_IAM requires --kafka-client kafka-python and the `aws` extra")
