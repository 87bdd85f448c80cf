"""TLS certificates and keys as PEM text, and the `ssl.SSLContext` that is built from them."""

import re
import ssl
import tempfile
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from streamkm_connectors.errors import StreamKMError, UsageError

_PEM_BLOCK_PATTERN = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----(.*?)-----END \1-----", re.DOTALL)
_PEM_LINE_LENGTH = 64

#: Takes property keys, and returns the value of the first that is set, or None.
PropertyReader = Callable[..., str | None]


@dataclass(frozen=True)
class TlsConfig:
    ca_certificates: str | None = None
    """The trusted certificate authorities, which replace the system's."""
    certificate_chain: str | None = None
    """The client's certificate chain, for mutual TLS."""
    private_key: str | None = field(default=None, repr=False)
    key_password: str | None = field(default=None, repr=False)
    check_hostname: bool = True

    @classmethod
    def from_properties(cls, read_property: PropertyReader) -> TlsConfig:
        """Read the `ssl.` properties. Inline PEM text takes precedence over a file."""

        def read_pem(inline_keys: tuple[str, ...], path_keys: tuple[str, ...]) -> str | None:
            text, path = read_property(*inline_keys), read_property(*path_keys)
            if text:
                return _normalize_pem(text, inline_keys[0])
            return path and _normalize_pem(Path(path).read_text(errors="replace"), path)

        certificate_chain = read_pem(
            ("ssl.keystore.certificate.chain", "ssl.certificate.pem"),
            ("ssl.certificate.location", "ssl.keystore.location"),
        )
        return cls(
            read_pem(("ssl.truststore.certificates", "ssl.ca.pem"), ("ssl.ca.location", "ssl.truststore.location")),
            certificate_chain,
            read_pem(("ssl.keystore.key", "ssl.key.pem"), ("ssl.key.location",)) or certificate_chain,
            read_property("ssl.key.password"),
            read_property("ssl.endpoint.identification.algorithm") not in ("", "none"),
        )

    def create_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cadata=self.ca_certificates)
        context.check_hostname = self.check_hostname
        if self.ca_certificates:  # a private CA often lacks X.509 extensions, which Java and librdkafka tolerate
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if self.certificate_chain:
            self._load_client_certificate(context)
        return context

    def _load_client_certificate(self, context: ssl.SSLContext) -> None:
        with tempfile.NamedTemporaryFile("w") as file:  # the ssl module loads keys only from files
            print(*dict.fromkeys([self.certificate_chain, self.private_key]), sep="\n", file=file, flush=True)
            try:
                context.load_cert_chain(file.name, password=self.key_password or "")
            except ssl.SSLError:
                raise StreamKMError(
                    "the client's private key cannot be loaded;"
                    " check ssl.key.password, and that the key matches the certificate"
                ) from None


def _normalize_pem(text: str, source_name: str) -> str:
    """Return only the PEM blocks of `text`, and restore the line breaks that a properties file removes."""
    blocks = _PEM_BLOCK_PATTERN.findall(text)
    if not blocks:
        raise UsageError(
            f"{source_name} is not in PEM format. Export a Java trust store with `keytool -list -rfc`,"
            " and a PKCS #12 key store with `openssl pkcs12`"
        )

    def wrap_body(body: str) -> str:
        has_headers = ":" in body
        return body.strip() if has_headers else textwrap.fill("".join(body.split()), _PEM_LINE_LENGTH)

    return "".join(f"-----BEGIN {label}-----\n{wrap_body(body)}\n-----END {label}-----\n" for label, body in blocks)
