"""The JSON that Corral writes."""

import json


def encode(value: object) -> bytes:
    """ASCII JSON, which can carry even a lone surrogate from a client."""
    return json.dumps(value, separators=(",", ":")).encode()
