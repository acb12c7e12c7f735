"""Talks to a running Corral."""

import json
import ssl
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from app.cli.common import fail, printable
from app.protocol.replies import error_text
from app.settings.addresses import CORRAL_PORT, Address, parse_address, parse_listen
from app.settings.certificates import check_certificate, trusting
from app.settings.files import SettingsError
from app.settings.variables import environment


def locate(url: str | None, key: str | None) -> tuple[Address, dict[str, str], Path | None]:
    """Its address, the headers that carry the key, and a certificate to trust."""
    try:
        variables = environment()
        if given := url or variables.get("CORRAL_URL"):
            address = parse_address(given, CORRAL_PORT)
        else:
            address = _listener(variables.get("CORRAL_LISTEN", "").strip() or CORRAL_PORT)
            if variables.get("CORRAL_TLS__CERT"):
                address = replace(address, scheme="https")
    except SettingsError as error:
        fail(error)
    except ValueError as error:
        fail(f"--url: {error}")
    key = (key or variables.get("CORRAL_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        fail("--key: a key is one line of ASCII")
    headers = {"x-api-key": key, "authorization": address.authorization}
    ca = None
    if named := variables.get("CORRAL_CA", "").strip():
        try:
            ca = check_certificate(Path(named).expanduser())
        except ValueError as error:
            fail(f"CORRAL_CA: {error}")
    return address, {name: value for name, value in headers.items() if value}, ca


def path_segment(text: str) -> str:
    """Dots are escaped too, or `..` would be taken for a step up the path."""
    return quote(text, safe="").replace(".", "%2E")


def _listener(listen: object) -> Address:
    address = parse_listen(listen)
    return replace(address, host="127.0.0.1") if address.host in ("0.0.0.0", "::") else address


class Remote:
    def __init__(self, url: str | None, key: str | None):
        self.address, headers, ca = locate(url, key)
        self.key = headers.get("x-api-key", "")
        verify = trusting(ca) if ca else ssl.create_default_context()
        self._client = httpx.Client(headers=headers, timeout=60, trust_env=False, verify=verify)

    def request(
        self, method: str, path: str, body: object = None, **query: str | int | None
    ) -> Any:
        """Ends the command, with the reason, unless it succeeds."""
        try:
            return self.try_request(method, path, body, **query)
        except RemoteError as error:
            fail(error)

    def try_request(
        self, method: str, path: str, body: object = None, **query: str | int | None
    ) -> Any:
        url = self.address.url
        query = {name: value for name, value in query.items() if value is not None}
        try:
            response = self._client.request(method, url + path, params=query or None, json=body)
        except httpx.HTTPError as error:
            raise self._unreachable(error) from None
        return self._read(response)

    def stream(self, path: str, body: object) -> Iterator[dict[str, Any]]:
        """The lines of a POST's progress. Ends the command, with the reason, if it fails."""
        try:
            with self._client.stream(
                "POST", self.address.url + path, json=body, timeout=None
            ) as response:
                if not response.is_success:
                    response.read()
                    self._read(response)
                for line in map(json.loads, response.iter_lines()):
                    if "error" in line:
                        raise RemoteError(printable(line["error"]))
                    yield line
        except httpx.HTTPError as error:
            fail(self._unreachable(error))
        except RemoteError as error:
            fail(error)

    def _unreachable(self, error: httpx.HTTPError) -> "RemoteError":
        url = self.address.url
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return RemoteError(
                f"the certificate of {url} is not trusted; set CORRAL_CA to its file"
            )
        advice = "start it with `corral serve`, or give its address with --url"
        return RemoteError(f"no Corral answers at {url}; {advice}")

    def _read(self, response: httpx.Response) -> Any:
        url = self.address.url
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            advice = f"Corral's usual port is {CORRAL_PORT}"
            if self.address.port == CORRAL_PORT:
                advice = "was `ollama serve` started with OLLAMA_HOST set to Corral's address?"
            raise RemoteError(f"{url} is not a Corral; {advice}")
        if response.is_error:
            hint = "; set --key or CORRAL_KEY" if response.status_code == 401 else ""
            if answer.get("error") == "not found" and self.address.path:
                hint = f"; leave {self.address.path} out of --url"
            raise RemoteError(printable(error_text(response.content)) + hint)
        return answer


class RemoteError(Exception):
    pass
