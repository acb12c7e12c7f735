"""Every setting, with its type and default."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_data_path
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from app.protocol.names import matches, parse_name
from app.settings.addresses import CORRAL_PORT, OLLAMA_PORT, Address, parse_address, parse_listen
from app.settings.backends import BackendSettings
from app.settings.certificates import server_context
from app.settings.fields import (
    AnyCase,
    Count,
    Duration,
    DurationOrZero,
    Expanded,
    ExtraRoute,
    File,
    Labels,
    Model,
    ModelOrPattern,
    Name,
    Networks,
    NotMonths,
    Options,
    Origin,
    Secret,
    Section,
    Size,
    StoreUrl,
    Words,
    as_list,
    check_sha256,
    check_user_header,
    hash_key,
    is_pattern,
    parse_keep_alive,
    repeated,
)
from app.settings.pipelines import PipelineSettings

Strategy = Literal["least-inflight", "fastest", "weighted"]
OverflowPolicy = Literal["warn", "refuse"]
_VARIABLE_MISSPELT = re.compile(r"\$[A-Z_][A-Z0-9_]*|%[A-Z_][A-Z0-9_]*%")
_THIS_MACHINE = re.compile(r"//(127\.0\.0\.1|0\.0\.0\.0):")


class AliasSettings(Section):
    target: Model
    labels: Labels = frozenset()
    fallback: Annotated[tuple[Model, ...], BeforeValidator(as_list)] = ()
    fallback_after: Duration | None = None
    options: Options = Field(default_factory=dict)
    keep_alive: Annotated[float | None, PlainValidator(parse_keep_alive)] = None
    overflow: Annotated[OverflowPolicy, AnyCase] | None = None

    @model_validator(mode="before")
    @classmethod
    def _target_alone(cls, data: Any) -> Any:
        return {"target": data} if isinstance(data, str) else data


class Limits(Section):
    max_concurrent: Count | None = None
    requests_per_minute: Count | None = None
    tokens_per_day: Count | None = None


class ClientSettings(Limits):
    name: Name
    key: Secret | None = Field(default=None, repr=False)
    key_sha256: Annotated[str, AnyCase, AfterValidator(check_sha256), Expanded] | None = None
    networks: Networks = ()
    admin: bool = False
    owns: Annotated[
        tuple[Name, ...], BeforeValidator(lambda e: [e] if isinstance(e, str) else e)
    ] = ()
    priority: Annotated[Literal["high", "normal", "low"], AnyCase] = "normal"
    models: Words = ("*",)
    user_header: Annotated[str, AnyCase, AfterValidator(check_user_header)] | None = None
    user_jwt_secret: Secret | None = Field(default=None, repr=False)
    per_user: Limits = Limits()

    @cached_property
    def key_hash(self) -> str | None:
        return hash_key(self.key) if self.key else self.key_sha256

    def check_owned(self, backends: Sequence[BackendSettings]) -> None:
        names = [each.name for each in backends]
        for name in self.owns:
            if name not in names and name.rpartition("@")[0] not in names:
                raise ValueError(
                    f"{self.name} owns {name!r}, but the backends are {', '.join(names)}"
                )

    @model_validator(mode="after")
    def _can_be_recognised(self) -> Self:
        if self.key and self.key_sha256:
            raise ValueError("give key or key_sha256, not both")
        if not self.key_hash and not self.networks:
            raise ValueError("needs a key or networks; `corral key NAME` makes a key")
        if self.per_user != Limits() and not (self.user_header or self.user_jwt_secret):
            example = "such as X-OpenWebUI-User-Email"
            raise ValueError(f"per_user needs a user_header, {example}, or a user_jwt_secret")
        return self


class RoutingSettings(Section):
    strategy: Annotated[Strategy, AnyCase] = "least-inflight"

    split_embeddings: bool = True
    hedge: bool = True
    preempt: bool = True


class ContextSettings(Section):
    overflow: Annotated[OverflowPolicy, AnyCase] = "warn"


class QueueSettings(Section):
    max_requests: Annotated[int, Field(ge=0)] = 10_000
    timeout: Duration = 1800
    outage_grace: DurationOrZero = 30


class HealthSettings(Section):
    interval: Duration = 2
    timeout: Duration = 2
    fall: Count = 2
    rise: Count = 1


class TimeoutSettings(Section):
    connect: Duration = 3
    first_byte: Duration = 1800
    stall: Duration = 300
    shutdown: Duration = 60
    heartbeat: Duration | None = None


class RetrySettings(Section):
    attempts: Count = 3
    resume: bool = True


class LimitSettings(Section):
    max_body: Size = 64 * 2**20
    max_buffered: Size = 2**30


class LogSettings(Section):
    level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"
    format: Annotated[Literal["text", "json"], AnyCase] = "text"


class ConversationSettings(Section):
    path: File | None = None
    max_age: Annotated[Duration, NotMonths] = 30 * 86400
    max_size: Size = 8 * 2**20
    snapshots: Annotated[int, Field(ge=0)] = 32

    @property
    def file(self) -> Path:
        default = user_data_path("corral", appauthor=False) / "conversations.db"
        return self.path or default


class StateSettings(Section):
    path: File | None = None
    usage_max_age: Annotated[DurationOrZero, NotMonths] = 400 * 86400
    history_max_age: Annotated[DurationOrZero, NotMonths] = 7 * 86400

    @property
    def file(self) -> Path:
        return self.path or user_data_path("corral", appauthor=False) / "state.db"


class SyncSettings(Section):
    auto: bool = False
    listen: Annotated[Address | None, PlainValidator(parse_listen)] = None
    url: Annotated[Address | None, PlainValidator(parse_address), Expanded] = None

    @model_validator(mode="after")
    def _can_be_reached(self) -> Self:
        if self.url and (self.url.path or ":" in self.url.host):
            raise ValueError(
                "url must be a host name or IPv4 address and a port, as in corral:11436"
            )
        return self


class ClusterSettings(Section):
    url: StoreUrl | None = Field(default=None, repr=False)


class TlsSettings(Section):
    cert: File | None = None
    key: File | None = None

    @model_validator(mode="after")
    def _can_be_served(self) -> Self:
        if self.key and not self.cert:
            raise ValueError("a key needs its cert")
        if self.cert:
            server_context(self.cert, self.key)
        return self


class Settings(Section, BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CORRAL_", env_nested_delimiter="__", validate_default=False
    )

    tls: TlsSettings = TlsSettings()
    listen: Annotated[Address, PlainValidator(parse_listen)] = Address("127.0.0.1", CORRAL_PORT)
    allowed_hosts: Words = ()
    allowed_origins: Annotated[tuple[Origin, ...], BeforeValidator(as_list)] = ()
    trusted_proxies: Networks = ()
    admin_networks: Networks | None = None
    allow_cloud: bool = False
    extra_routes: Annotated[tuple[ExtraRoute, ...], BeforeValidator(as_list)] = ()
    backends: Annotated[tuple[BackendSettings, ...], BeforeValidator(as_list)] = (
        BackendSettings(url=Address("127.0.0.1", OLLAMA_PORT)),
    )
    routing: RoutingSettings = RoutingSettings()
    context: ContextSettings = ContextSettings()
    queue: QueueSettings = QueueSettings()
    health: HealthSettings = HealthSettings()
    timeouts: TimeoutSettings = TimeoutSettings()
    retries: RetrySettings = RetrySettings()
    limits: LimitSettings = LimitSettings()
    log: LogSettings = LogSettings()
    aliases: dict[ModelOrPattern, AliasSettings] = Field(default_factory=dict)
    clients: tuple[ClientSettings, ...] = ()
    pipelines: dict[Model, PipelineSettings] = Field(default_factory=dict)
    conversations: ConversationSettings = ConversationSettings()
    state: StateSettings = StateSettings()
    sync: SyncSettings = SyncSettings()
    cluster: ClusterSettings = ClusterSettings()

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        *_: Any,
        **__: Any,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Only `load_settings` reads the environment."""
        return (init_settings,)

    @cached_property
    def pipelines_by_key(self) -> dict[str, PipelineSettings]:
        return {parse_name(name).key: pipeline for name, pipeline in self.pipelines.items()}

    @cached_property
    def aliases_by_key(self) -> dict[str, AliasSettings]:
        return {parse_name(name).key: alias for name, alias in self.named_aliases.items()}

    @cached_property
    def named_aliases(self) -> dict[str, AliasSettings]:
        return {name: alias for name, alias in self.aliases.items() if not is_pattern(name)}

    def alias_for(self, key: str, is_installed: bool) -> AliasSettings | None:
        if (alias := self.aliases_by_key.get(key)) or is_installed:
            return alias
        patterns = (name for name in self.aliases if is_pattern(name) and matches(key, [name]))
        return self.aliases.get(next(patterns, ""))

    @property
    def warnings(self) -> list[str]:
        """What is valid, but seldom meant."""
        warnings = [
            f"the key of client {client.name} is the very text that looks like a variable's name;"
            ' to use a variable, write "${NAME}"'
            for client in self.clients
            if _VARIABLE_MISSPELT.fullmatch(client.key or "")
        ]
        if any(client.name == "anonymous" for client in self.clients):
            warnings.append("a client named anonymous cannot see its own requests; rename it")
        if self.clients and not self.admin_networks and not any(c.admin for c in self.clients):
            warnings.append(
                "nobody can pull models, drain or reload: give a client `admin: true`, or set"
                " admin_networks. SIGHUP still reloads"
            )
        return warnings

    def models_named(self) -> Iterator[tuple[str, str, frozenset[str], str | None]]:
        """Each model that the settings rely on: who needs it, its name, labels and backend."""
        for name, alias in self.aliases.items():
            yield f"the alias {name}", alias.target, alias.labels, None
            for model in alias.fallback:
                yield f"the alias {name}", model, frozenset(), None
        for backend in self.backends:
            for model in () if backend.discover else backend.keep_loaded:
                yield "keep_loaded", model, frozenset(), backend.name
        for name, pipeline in self.pipelines.items():
            for step in pipeline.steps:
                if step.model and parse_name(step.model).key not in self.aliases_by_key:
                    yield f"step {step.name} of {name}", step.model, step.labels, step.backend

    @field_validator("listen")
    @classmethod
    def _https_has_a_certificate(cls, listen: Address, earlier: ValidationInfo) -> Address:
        if listen.is_tls and "tls" in earlier.data and not earlier.data["tls"].cert:
            raise ValueError("https needs a certificate; set tls.cert and tls.key, or use http://")
        return listen

    @field_validator("backends")
    @classmethod
    def _distinct_backends(
        cls, backends: tuple[BackendSettings, ...]
    ) -> tuple[BackendSettings, ...]:
        if place := repeated(_THIS_MACHINE.sub("//localhost:", each.machine) for each in backends):
            raise ValueError(f"{place} is listed twice; list it once, with a weight if need be")
        if name := repeated(backend.name for backend in backends):
            raise ValueError(f"two backends are named {name!r}; give each its own name")
        return backends or cls.model_fields["backends"].default

    @field_validator("clients")
    @classmethod
    def _distinct_clients(
        cls, clients: tuple[ClientSettings, ...], earlier: ValidationInfo
    ) -> tuple[ClientSettings, ...]:
        for client in clients if "backends" in earlier.data else ():
            client.check_owned(earlier.data["backends"])
        if name := repeated(client.name for client in clients):
            raise ValueError(f"two clients are named {name!r}; give each its own name")
        if repeated(client.key_hash for client in clients if client.key_hash):
            raise ValueError("two clients have the same key; give each its own")
        if network := repeated(str(each) for client in clients for each in set(client.networks)):
            raise ValueError(f"two clients have the network {network}; give it to one")
        return clients

    @field_validator("aliases")
    @classmethod
    def _aliases_name_models(cls, aliases: dict[str, AliasSettings]) -> dict[str, AliasSettings]:
        keys = {name: name if is_pattern(name) else parse_name(name).key for name in aliases}
        if key := repeated(keys.values()):
            raise ValueError(f"two aliases spell {key}; keep one")
        # An alias may wrap the real model of its own name, to give it a fallback.
        invented = {
            key for name, key in keys.items() if key != parse_name(aliases[name].target).key
        }
        for name, alias in aliases.items():
            for model in (alias.target, *alias.fallback):
                if parse_name(model).key in invented - {keys[name]}:
                    raise ValueError(f"{name} points to the alias {model}; name a real model")
        return aliases

    @field_validator("pipelines")
    @classmethod
    def _pipelines_fit_in(
        cls, pipelines: dict[str, PipelineSettings], earlier: ValidationInfo
    ) -> dict[str, PipelineSettings]:
        keys = [parse_name(name).key for name in pipelines]
        aliases = (name for name in earlier.data.get("aliases", ()) if not is_pattern(name))
        if key := repeated([*keys, *(parse_name(name).key for name in aliases)]):
            raise ValueError(f"{key} names two pipelines, or a pipeline and an alias; keep one")
        backends = {backend.name for backend in earlier.data.get("backends", ())}
        for name, step in ((n, step) for n, each in pipelines.items() for step in each.steps):
            if step.model and parse_name(step.model).key in keys:
                raise ValueError(f"step {step.name} of {name} names a pipeline; name a real model")
            if step.backend and backends and step.backend not in backends:
                known = ", ".join(sorted(backends))
                raise ValueError(
                    f"step {step.name} of {name} names the backend {step.backend};"
                    f" there are {known}"
                )
        return pipelines
