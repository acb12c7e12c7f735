"""How many clients fit in the limit on open files."""

import sys
from contextlib import suppress

_FOR_OTHER_USES = 128
"""Probes, stores, and the connections that are being refused."""
_ENOUGH = 4096


def most_requests() -> int:
    """Each needs a socket to its client, and may need one to a backend."""
    with suppress(ImportError):  # Windows has no such limit
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) != resource.RLIM_INFINITY:
            return max((limit - _FOR_OTHER_USES) // 2, limit // 4)
    return sys.maxsize


def warning() -> str | None:
    if (most := most_requests()) * 2 + _FOR_OTHER_USES >= _ENOUGH:
        return None
    advice = "raise it with `ulimit -n 65536`, or LimitNOFILE in a systemd unit"
    problem = f"the limit on open files allows only {most} requests at once, and more get 503"
    return f"{problem}; {advice}"
