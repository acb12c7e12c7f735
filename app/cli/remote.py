"""Talks to a running Corral."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from app.cli.common import fail, printable
from app.settings.addresses import CORRAL_PORT, Address, parse_address, parse_listen
from app.settings.files import SettingsError, read_dotenv


def locate(url: str | None, key: str | None) -> tuple[Address, dict[str, str]]:
    """Its address, and the headers that carry the key."""
    try:
        variables = read_dotenv(Path(".env")) | dict(os.environ)
        if given := url or variables.get("CORRAL_URL"):
            address = parse_address(given, CORRAL_PORT)
        else:
            address = _listener(variables.get("CORRAL_LISTEN", "").strip() or CORRAL_PORT)
    except SettingsError as error:
        fail(error)
    except ValueError as error:
        fail(f"--url: {error}")
    key = (key or variables.get("CORRAL_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        fail("--key: a key is one line of ASCII")
    headers = {"x-api-key": key, "authorization": address.authorization}
    return address, {name: value for name, value in headers.items() if value}


def _listener(listen: object) -> Address:
    address = parse_listen(listen)
    return replace(address, host="127.0.0.1") if address.host in ("0.0.0.0", "::") else address


class Remote:
    def __init__(self, url: str | None, key: str | None):
        self.address, headers = locate(url, key)
        self._client = httpx.Client(headers=headers, timeout=60, trust_env=False)

    def request(self, method: str, path: str, **query: str | int | None) -> Any:
        """Ends the command, with the reason, unless it succeeds."""
        try:
            return self.try_request(method, path, **query)
        except RemoteError as error:
            fail(error)

    def try_request(self, method: str, path: str, **query: str | int | None) -> Any:
        url = self.address.url
        query = {name: value for name, value in query.items() if value is not None}
        try:
            response = self._client.request(method, url + path, params=query or None)
        except httpx.HTTPError:
            advice = "start it with `corral serve`, or give its address with --url"
            raise RemoteError(f"no Corral answers at {url}; {advice}") from None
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
            raise RemoteError(printable(answer.get("error", response.status_code)) + hint)
        return answer


class RemoteError(Exception):
    pass
