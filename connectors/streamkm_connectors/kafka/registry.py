"""Converts messages in the Schema Registry wire format to JSON, so that all messages share one decoder."""

import contextlib
import io
import json
import time
import uuid
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import fastavro
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import urllib3

from streamkm_connectors.errors import StreamKMError, UsageError
from streamkm_connectors.formats.encode import encode_json
from streamkm_connectors.kafka.tls import TlsConfig
from streamkm_connectors.web import build_auth_headers, create_pool, get_origin, is_http_url

#: The delays between retries after a 404. A schema that one registry node has just stored may be unknown to another.
NOT_FOUND_RETRY_DELAYS_SECONDS = 0.2, 0.4, 0.8, 1.6, 3.0, 4.0
#: For this long after those retries have failed, an unknown schema is requested once per batch, without retries.
_RETRY_COOLDOWN_SECONDS = 60
_MAX_CACHED_SCHEMAS = 1024
#: What Avro and Protobuf readers raise for a payload that does not match its schema.
_PAYLOAD_ERRORS = EOFError, ValueError, IndexError, ArithmeticError, MemoryError, RecursionError
#: The `error_code` values with which a registry reports an unknown subject, version or schema.
_NOT_FOUND_ERROR_CODES = 40401, 40402, 40403

#: Converts a payload to JSON, or raises `_InvalidMessageError`.
PayloadDecoder = Callable[[bytes], bytes]


class _InvalidMessageError(Exception):
    """A fault of one message, which is rejected. Any other exception ends the run before its offset is committed."""


class _SchemaReference(msgspec.Struct):
    name: str
    subject: str
    version: int


class _SchemaResponse(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str | None = None
    references: list[_SchemaReference] | None = None


class _ErrorResponse(msgspec.Struct):
    error_code: int


class SchemaRegistryClient:
    def __init__(self, url: str | None, user_info: str | None = None, tls: TlsConfig | None = None) -> None:
        """`user_info` is `user:password`. If `url` is None, messages in the wire format are rejected."""
        self.url = url and url.split(",")[0].rstrip("/")
        if self.url and not is_http_url(self.url):
            raise UsageError("--schema-registry or schema.registry.url must have the form https://host:port")
        self._headers = urllib3.make_headers(basic_auth=user_info) if user_info else build_auth_headers(self.url or "")
        retries = urllib3.Retry(5, redirect=False, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503, 504))
        ssl_context = tls.create_context() if tls and tls != TlsConfig() else None
        self._pool = create_pool(self.url or "", ssl_context, retries=retries, timeout=10)
        self._decoders: dict[str, PayloadDecoder] = {}
        self._cooldown_end_time = 0.0

    def decode_messages(self, values: pa.Array) -> tuple[pa.Array, dict[int, str]]:
        """Return `values` with each wire-format message as JSON, and the reject reason of each invalid one by index."""
        rows = np.flatnonzero(pc.match_substring_regex(values, r"^[\x00\x01]").to_numpy(zero_copy_only=False))
        if not len(rows):
            return values, {}
        messages = values.to_pylist()
        errors = {}
        unknown_ids: set[str] = set()
        for row in rows.tolist():
            try:
                messages[row] = self._decode_message(messages[row], unknown_ids)
            except _InvalidMessageError as error:
                errors[row] = str(error)
        return pa.array(messages, pa.binary()), errors

    def _decode_message(self, message: bytes, unknown_ids: set[str]) -> bytes:
        """Decode `message`, which starts with 0x00 and a 4-byte id, or with 0x01 and a 16-byte GUID."""
        prefix_length = 17 if message[0] else 5
        if len(message) < prefix_length:
            raise _InvalidMessageError("the message is neither JSON nor in the schema registry wire format")
        if self.url is None:
            raise _InvalidMessageError("the message has a schema registry prefix; give --schema-registry")
        id_bytes = message[1:prefix_length]
        schema_id = f"guids/{uuid.UUID(bytes=id_bytes)}" if message[0] else f"ids/{int.from_bytes(id_bytes)}"
        if schema_id not in self._decoders:
            schema = None if schema_id in unknown_ids else self._fetch_schema(f"schemas/{schema_id}")
            if schema is None:
                unknown_ids.add(schema_id)
                raise _InvalidMessageError(f"schema {schema_id} does not exist in the registry")
            if len(self._decoders) >= _MAX_CACHED_SCHEMAS:
                del self._decoders[next(iter(self._decoders))]
            self._decoders[schema_id] = self._build_decoder(schema_id, schema)
        return self._decoders[schema_id](message[prefix_length:])

    def _build_decoder(self, schema_id: str, schema: _SchemaResponse) -> PayloadDecoder:
        """Build the decoder for `schema`. An unusable schema ends the run, since its messages may be valid."""
        schema_type = schema.schema_type or "AVRO"
        if schema_type == "JSON":
            return lambda payload: payload
        build_reader = _build_protobuf_reader if schema_type == "PROTOBUF" else _build_avro_reader
        try:
            read_payload = build_reader(schema.schema, self._resolve_references(schema, {}))
        except (ValueError, LookupError, TypeError, fastavro.schema.SchemaParseException) as error:
            raise StreamKMError(f"the registry's schema {schema_id} cannot be loaded: {error}") from None

        def decode_payload(payload: bytes) -> bytes:
            try:
                return encode_json(read_payload(payload))
            except _PAYLOAD_ERRORS:
                raise _InvalidMessageError(
                    f"the payload does not match {schema_type.title()} schema {schema_id}"
                ) from None

        return decode_payload

    def _resolve_references(self, schema: _SchemaResponse, texts: dict[str, str]) -> dict[str, str]:
        """Add the text of each transitive reference of `schema` to `texts`, dependencies first, and return `texts`."""
        for reference in schema.references or ():
            if reference.name not in texts:
                path = f"subjects/{quote(reference.subject, safe='')}/versions/{reference.version}"
                dependency = self._parse_response(self._request(path)) or self._fetch_schema(f"{path}?deleted=true")
                if dependency is None:
                    raise ValueError(f"it references subject {reference.subject!r}, which is not in the registry")
                self._resolve_references(dependency, texts)
                texts[reference.name] = dependency.schema
        return texts

    def _fetch_schema(self, path: str) -> _SchemaResponse | None:
        """Fetch the schema at `path`, with retries after a 404, or return None if it does not exist."""
        delays = NOT_FOUND_RETRY_DELAYS_SECONDS if time.monotonic() >= self._cooldown_end_time else ()
        for delay in (0, *delays):
            time.sleep(delay)
            if (response := self._request(path)).status != 404:
                break
        schema = self._parse_response(response)
        if schema is None and delays:
            self._cooldown_end_time = time.monotonic() + _RETRY_COOLDOWN_SECONDS
        return schema

    def _request(self, path: str) -> urllib3.BaseHTTPResponse:
        try:
            return self._pool.request("GET", f"{self.url}/{path}", headers=self._headers)
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            hint = "; see schema.registry.ssl.truststore.location" * isinstance(cause, urllib3.exceptions.SSLError)
            raise self._build_outage_error(f"is unavailable ({type(cause).__name__}){hint}") from None

    def _parse_response(self, response: urllib3.BaseHTTPResponse) -> _SchemaResponse | None:
        """Return the schema, or None if the registry itself reports that it does not exist.

        Any other response, such as a proxy's 404, says nothing about the message and raises `StreamKMError`.
        """
        if response.status not in (200, 404):
            raise self._build_outage_error(f"answered {response.status}")
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            if response.status == 200:
                return msgspec.json.decode(response.data, type=_SchemaResponse)
            if msgspec.json.decode(response.data, type=_ErrorResponse).error_code in _NOT_FOUND_ERROR_CODES:
                return None
        raise self._build_outage_error(
            f"answered {response.status} with neither a schema nor a registry's error_code for an unknown schema;"
            " check the URL, and any proxy in front of the registry"
        )

    def _build_outage_error(self, problem: str) -> StreamKMError:
        return StreamKMError(f"the schema registry at {get_origin(self.url or '')} {problem}")


def _build_avro_reader(schema_text: str, references: dict[str, str]) -> Callable[[bytes], Any]:
    def drop_default(node: dict[str, Any]) -> dict[str, Any]:
        """Remove `default`, which reading never needs. Java accepts defaults that do not match their field's type."""
        return {key: value for key, value in node.items() if key != "default"}

    named_schemas: dict[str, Any] = {}
    for text in [*references.values(), schema_text]:
        schema = fastavro.parse_schema(json.loads(text, object_hook=drop_default), named_schemas)
    return lambda payload: fastavro.schemaless_reader(io.BytesIO(payload), schema)


def _build_protobuf_reader(schema_text: str, references: dict[str, str]) -> Callable[[bytes], Any]:
    try:
        from streamkm_connectors.kafka.protobuf import ProtobufSchema
    except ImportError:
        raise UsageError("Protobuf messages require the `protobuf` extra, which is not installed") from None
    return ProtobufSchema(schema_text, references).decode
