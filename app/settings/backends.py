"""The settings of one backend."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    field_validator,
    model_validator,
)

from app.protocol.names import parse_name, usable_name
from app.settings.addresses import Address, parse_address
from app.settings.certificates import check_certificate
from app.settings.fields import (
    AnyCase,
    Count,
    Expanded,
    File,
    Headers,
    Labels,
    Model,
    Name,
    Section,
    Words,
    as_list,
    parse_slots,
    repeated,
)
from app.settings.hooks import SleepSettings, WakeSettings
from app.settings.hours import Hours, parse_hours

Capability = Annotated[
    Literal["completion", "tools", "vision", "thinking", "embedding", "rerank"], AnyCase
]


class BackendSettings(Section):
    url: Annotated[Address, PlainValidator(parse_address), Expanded]
    name: Name = Field(default_factory=lambda fields: fields["url"].authority + fields["url"].path)
    kind: Annotated[Literal["auto", "ollama", "llama.cpp", "openai"], AnyCase] = "auto"
    rename: dict[Name, Model] = Field(default_factory=dict)
    weight: Annotated[float, Field(gt=0)] = 1
    slots: Annotated[int | None, PlainValidator(parse_slots)] = None
    """None is `auto`."""
    tier: int = 0
    labels: Labels = frozenset()
    models: Words = ("*",)
    headers: Headers = Field(default_factory=dict, repr=False)
    discover: bool = False
    capabilities: Annotated[tuple[Capability, ...], BeforeValidator(as_list)] = ()
    max_context: Count | None = None
    keep_loaded: Annotated[tuple[Model, ...], BeforeValidator(as_list)] = ()
    ca: Annotated[File, AfterValidator(check_certificate)] | None = None
    hours: Annotated[Hours | None, PlainValidator(parse_hours)] = Field(default=None, repr=False)
    wake: WakeSettings | None = None
    sleep: SleepSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _address_alone(cls, data: Any) -> Any:
        return {"url": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _can_be_woken_again(self) -> Self:
        if self.sleep and not self.wake:
            raise ValueError("sleep needs wake: only a machine that Corral woke is put to sleep")
        if self.wake and self.discover:
            raise ValueError("wake is for one machine, and discover finds many; list it on its own")
        return self

    @field_validator("rename")
    @classmethod
    def _distinct_names(cls, rename: dict[str, str]) -> dict[str, str]:
        if key := repeated(parse_name(name).key for name in rename.values()):
            raise ValueError(f"two models are renamed to {key}; keep one")
        return rename

    @property
    def machine(self) -> str:
        """Where it is, whatever it is called. A Host header can pick among servers at one URL."""
        return f"{self.url.url} {self.headers.get('host', '')}".strip()

    @property
    def without_v1(self) -> Self:
        if not self.url.path.endswith("/v1"):
            return self
        return self.model_copy(update={"url": replace(self.url, path=self.url.path[:-3])})

    @cached_property
    def renamed_keys(self) -> set[str]:
        """Both the backend's names and the fleet's."""
        names = (*map(usable_name, self.rename), *self.rename.values())
        return {parse_name(name).key for name in names}

    @cached_property
    def kept_keys(self) -> list[str]:
        return [parse_name(name).key for name in self.keep_loaded]

    @property
    def all_headers(self) -> dict[str, str]:
        if self.url.authorization:
            return {"authorization": self.url.authorization} | self.headers
        return self.headers
