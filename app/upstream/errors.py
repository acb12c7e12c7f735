"""How an exchange with another server fails."""

import errno
import socket
import ssl


class UpstreamError(Exception):
    """Its text completes a sentence that begins with the server's name, and holds no secret."""


class Unreachable(UpstreamError):
    """No connection could be made, so nothing was sent."""


class Silent(UpstreamError):
    """It did not answer in time, which a busy server and a dead one do alike."""


class OtherKind(UpstreamError):
    """Something answered the probe, but not as this kind of server would."""

    def __init__(self, message: str, status: int = 200):
        super().__init__(message)
        self.needs_credentials = status == 401


class ErrorReply(UpstreamError):
    """It answered with an error. `message` is its own, and may quote a prompt."""

    def __init__(self, status: int, message: str):
        super().__init__(f"answered with status {status}")
        self.status = status
        self.message = message


def explain_connect_failure(error: BaseException) -> UpstreamError:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, socket.gaierror):
            return Unreachable("has a host name that does not resolve; check its spelling")
        if isinstance(cause, ssl.SSLCertVerificationError):
            # aiohttp's wrapper is of this class too, but has no message of its own.
            cause = getattr(cause, "certificate_error", cause)
            why = getattr(cause, "verify_message", "")
            advice = "to trust it, name the certificate's file in the backend's `ca`"
            return Unreachable(f"has a certificate that is not trusted ({why}); {advice}")
        if isinstance(cause, ssl.SSLError):
            return Unreachable("does not speak TLS; try http:// in its address")
        if isinstance(cause, ConnectionRefusedError):
            return Unreachable(
                "refuses connections; is Ollama running there, and listening beyond its own"
                " loopback (OLLAMA_HOST=0.0.0.0)?"
            )
        if isinstance(cause, OSError) and cause.errno in (errno.EMFILE, errno.ENFILE):
            return Silent("was not contacted, because Corral is out of file descriptors")
        cause = cause.__cause__ or cause.__context__
    return Unreachable("cannot be reached; is the machine on, and its port open?")
