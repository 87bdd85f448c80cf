"""Fingerprints that identify a file's content in a snapshot without disclosing it."""

import hashlib


def compute_fingerprint(data: bytes) -> bytes:
    """Return the SHA-256 digest of `data`."""
    return hashlib.sha256(data).digest()
