"""How a backend is woken, and put back to sleep."""

import re
from functools import partial
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator
from yarl import URL

from app.settings.addresses import Address, parse_address
from app.settings.fields import Duration, Expanded, Section

_WAKE_PORT = 9
_MAC = re.compile(r"[0-9a-f]{2}([:-]?)([0-9a-f]{2}\1){4}[0-9a-f]{2}", re.IGNORECASE)


def _check_mac(mac: str) -> str:
    if not _MAC.fullmatch(mac):
        raise ValueError(f'{mac!r} is not a MAC address, such as "aa:bb:cc:dd:ee:ff"')
    return mac


def _check_url(url: str) -> str:
    """The error never quotes it, since a webhook's address is its secret."""
    if not url.startswith(("http://", "https://")) or not URL(url).host:
        raise ValueError("expected a URL that starts with http:// or https://")
    return url


def _check_words(command: object) -> object:
    if not isinstance(command, list | tuple) or not command:
        raise ValueError("it runs with no shell, so give a list of words, as in [ssh, desk, true]")
    return [str(word).lower() if isinstance(word, bool) else word for word in command]


class Hook(Section):
    url: Annotated[str, AfterValidator(_check_url), Expanded] | None = Field(
        default=None, repr=False
    )
    command: Annotated[tuple[str, ...], BeforeValidator(_check_words)] = ()


class WakeSettings(Hook):
    mac: Annotated[str, AfterValidator(_check_mac)] | None = None
    address: Annotated[Address, PlainValidator(partial(parse_address, default_port=_WAKE_PORT))] = (
        Address("255.255.255.255", _WAKE_PORT)
    )
    timeout: Duration = 180

    @model_validator(mode="after")
    def _has_one_way(self) -> Self:
        if sum(map(bool, (self.mac, self.url, self.command))) != 1:
            raise ValueError("give one of mac, url and command")
        if "address" in self.model_fields_set and not self.mac:
            raise ValueError("address is where the packet for a mac goes; give a mac, or remove it")
        return self


class SleepSettings(Hook):
    after: Duration = 1200

    @model_validator(mode="after")
    def _has_one_way(self) -> Self:
        if bool(self.url) == bool(self.command):
            raise ValueError("give either url or command")
        return self
