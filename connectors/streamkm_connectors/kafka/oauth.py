"""Access tokens for SASL OAUTHBEARER, obtained with the OAuth 2.0 client credentials grant."""

import time
from dataclasses import dataclass, field

import urllib3

from streamkm_connectors.kafka.client import REQUEST_TIMEOUT_SECONDS, KafkaError
from streamkm_connectors.web import create_pool, get_origin

#: A token is refreshed after this fraction of its lifetime.
_REFRESH_FRACTION = 0.8
#: The lifetime of a token whose response has no `expires_in`.
_DEFAULT_LIFETIME_SECONDS = 300


@dataclass
class OAuthClient:
    endpoint_url: str = field(repr=False)
    client_id: str
    client_secret: str = field(repr=False)
    scope: str | None = None
    extensions: dict[str, str] = field(default_factory=dict)
    _token: str = field(default="", repr=False)
    _refresh_time: float = 0.0

    def get_token(self) -> str:
        """Return the cached token, after refreshing it if that is due."""
        if time.time() >= self._refresh_time:
            self._refresh_token()
        return self._token

    def _refresh_token(self) -> None:
        error_prefix = f"authentication failed: the token endpoint at {get_origin(self.endpoint_url)}"
        form = {"grant_type": "client_credentials"} | ({"scope": self.scope} if self.scope else {})
        headers = urllib3.make_headers(basic_auth=f"{self.client_id}:{self.client_secret}")
        pool = create_pool(self.endpoint_url, timeout=REQUEST_TIMEOUT_SECONDS, retries=urllib3.Retry(2, redirect=False))
        try:
            response = pool.request_encode_body("POST", self.endpoint_url, form, headers, encode_multipart=False)
            if response.status != 200:
                raise KafkaError(f"{error_prefix} answered {response.status}")
            body = response.json()
            self._token = body["access_token"]
            lifetime = float(body.get("expires_in", _DEFAULT_LIFETIME_SECONDS))
            self._refresh_time = time.time() + _REFRESH_FRACTION * lifetime
        except (urllib3.exceptions.HTTPError, ValueError, KeyError) as error:
            raise KafkaError(f"{error_prefix} returned no token ({type(error).__name__})") from None
