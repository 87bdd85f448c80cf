"""HTTP helpers for webhooks, schema registries and token endpoints, whose URLs may contain secrets."""

import html
import re
import ssl
import urllib.request
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote, unquote_plus

import urllib3

MAX_EXCERPT_LENGTH = 300
#: A shorter secret is redacted only as a whole word, since it can also occur inside an unrelated one.
_MIN_SUBSTRING_SECRET_LENGTH = 8
_JSON_ESCAPE_PATTERN = re.compile(r"""\\(?:u([0-9a-fA-F]{4})|(["\\/]))""")


def is_http_url(text: str) -> bool:
    """Return whether `text` is an HTTP or HTTPS URL with a host and no surrounding whitespace."""
    try:
        parts = urllib3.util.parse_url(text)
    except urllib3.exceptions.LocationParseError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.host) and text == text.strip()


def get_origin(url: str) -> str:
    """Return the scheme, host and port of `url`, which are safe to log. Any other part may contain a token."""
    parts = urllib3.util.parse_url(url)
    return f"{parts.scheme}://{parts.netloc}"


def build_auth_headers(url: str) -> dict[str, str]:
    """Return the basic authentication header for the user info in `url`, if it has any."""
    user_info = urllib3.util.parse_url(url).auth
    return urllib3.make_headers(basic_auth=unquote(user_info)) if user_info else {}


def create_pool(url: str, ssl_context: ssl.SSLContext | None = None, **options: Any) -> urllib3.PoolManager:
    """Create a connection pool for `url`, through the proxy that the environment configures for it, if any."""
    parts = urllib3.util.parse_url(url)
    proxies = urllib.request.getproxies()
    proxy_url = proxies.get(parts.scheme or "") or proxies.get("all")
    options |= {"ssl_context": ssl_context} if ssl_context else {}
    if proxy_url is None or urllib.request.proxy_bypass(parts.netloc or ""):
        return urllib3.PoolManager(**options)
    proxy_url = proxy_url if "://" in proxy_url else f"http://{proxy_url}"
    user_info = urllib3.util.parse_url(proxy_url).auth
    headers = urllib3.make_headers(proxy_basic_auth=unquote(user_info)) if user_info else {}
    return urllib3.ProxyManager(get_origin(proxy_url), proxy_headers=headers, **options)


class ResponseRedactor:
    """Makes a response body safe to log. A server may echo any part of the request, including its credentials."""

    def __init__(self, url: str, header_values: Iterable[str]) -> None:
        """Treat the user info, path segments and query values of `url`, and all of `header_values`, as secrets."""
        parts = urllib3.util.parse_url(url)
        secrets = [*(parts.auth or "").split(":", 1), *(parts.path or "").split("/")]
        secrets += [parameter.split("=", 1)[-1] for parameter in (parts.query or "").split("&")]
        for value in header_values:
            secrets += [value, *re.split(r'[\s,;="]', value)]
        variants = {
            variant for secret in secrets for variant in (secret, _decode_escapes(secret), unquote_plus(secret))
        }
        patterns = [
            re.escape(secret) if len(secret) >= _MIN_SUBSTRING_SECRET_LENGTH else rf"(?<!\w){re.escape(secret)}(?!\w)"
            for secret in sorted(filter(None, variants), key=len, reverse=True)
        ]
        self._pattern = re.compile("|".join(patterns) or "(?!)", re.IGNORECASE)

    def format_excerpt(self, body: bytes) -> str:
        """Return `body` as one line of at most `MAX_EXCERPT_LENGTH` printable characters, with secrets as `***`."""
        text = self._pattern.sub("***", _decode_escapes(body.decode(errors="replace")))
        line = " ".join("".join(char if char.isprintable() else " " for char in text).split())
        return line if len(line) <= MAX_EXCERPT_LENGTH else line[: MAX_EXCERPT_LENGTH - 3] + "..."


def _decode_escapes(text: str) -> str:
    """Decode JSON, HTML and percent escapes, any of which could hide an echoed secret from a literal match."""
    return unquote(html.unescape(_JSON_ESCAPE_PATTERN.sub(lambda match: match[2] or chr(int(match[1], 16)), text)))
