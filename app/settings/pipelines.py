"""The settings of pipelines, checked as far as they can be before a request comes."""

import re
from collections.abc import Iterator
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import quote

from pydantic import AfterValidator, ConfigDict, Field, JsonValue, PlainValidator, model_validator

from app.protocol.options import check_options
from app.settings.addresses import Address, parse_address
from app.settings.fields import (
    Duration,
    Expanded,
    Headers,
    Labels,
    Model,
    Name,
    Numbers,
    Section,
    repeated,
)

if TYPE_CHECKING:
    from app.settings.templates import Template
else:
    Template = Any  # Jinja is imported only if there is a pipeline

_MODEL_KEYS = ("prompt", "system", "options", "format", "labels", "backend")
_SERVICE_KEYS = ("body", "headers")


class ServiceUrl(NamedTuple):
    address: Address
    target: str


def _template(source: object) -> Template:
    from app.settings.templates import Template

    if not isinstance(source, str):
        raise ValueError('expected a template; put it in quotes, as in "{{ input }}"')
    return Template(source)


def _expression(source: object) -> Template:
    """The braces may be left out."""
    source = str(source) if isinstance(source, bool) else source
    is_bare = isinstance(source, str) and not re.search(r"\{[{%]", source)
    return _template(f"{{{{ {source} }}}}" if is_bare else source)


def _body(value: object) -> object:
    """Each string in it is a template of its own, so that no value can break the JSON."""
    if isinstance(value, dict):
        return {str(key): _body(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_body, value)]
    return _template(value) if isinstance(value, str) else value


def _service_url(url: object) -> ServiceUrl:
    parts = re.fullmatch(r"(https?://[^/?#]+)([^#]*)", str(url).strip(), re.IGNORECASE)
    if "{{" in str(url):
        raise ValueError("a url is not a template, so that no input can steer it; use `body`")
    if not parts:
        raise ValueError("expected a URL, such as http://search:8000/find")
    target = quote(parts[2], safe="/?&=%:@+,;")
    return ServiceUrl(parse_address(parts[1]), target if target.startswith("/") else f"/{target}")


def _check_step_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
        raise ValueError(f"{name!r} may have only the letters A to Z, digits, _ and -")
    return name


def _templates_in(value: object) -> Iterator[Template]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _templates_in(item)
    elif hasattr(value, "variables"):
        yield value  # type: ignore[misc]


class StepSettings(Section):
    model_config = ConfigDict(str_strip_whitespace=False)  # a stop sequence may be a line break

    name: Annotated[str, AfterValidator(_check_step_name)]
    model: Model | None = None
    prompt: Annotated[Template | None, PlainValidator(_template)] = None
    system: Annotated[Template | None, PlainValidator(_template)] = None
    options: Annotated[dict[str, JsonValue], AfterValidator(check_options), Numbers] = Field(
        default_factory=dict
    )
    format: Annotated[Literal["json"] | dict[str, JsonValue] | None, Numbers] = None
    labels: Labels = frozenset()
    backend: Name | None = None
    url: Annotated[ServiceUrl | None, PlainValidator(_service_url), Expanded] = None
    body: Annotated[Any, PlainValidator(_body), Numbers] = None
    headers: Headers = Field(default_factory=dict, repr=False)
    when: Annotated[Template | None, PlainValidator(_expression)] = None
    for_each: Annotated[Template | None, PlainValidator(_expression)] = None
    timeout: Duration | None = None
    retries: Annotated[int, Field(ge=0, le=10)] | None = None
    default: JsonValue = None

    def templates(self) -> Iterator[tuple[str, Template]]:
        for key in ("prompt", "system", "body", "when", "for_each"):
            for template in _templates_in(getattr(self, key)):
                yield key, template

    @cached_property
    def needs(self) -> set[str]:
        """The steps that its templates name."""
        return {name for _, each in self.templates() for name in each.fields_of("steps") or ()}

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if bool(self.model) == bool(self.url):
            raise ValueError(f"step {self.name} needs either a model or a url")
        for key in self.model_fields_set & set(_SERVICE_KEYS if self.model else _MODEL_KEYS):
            raise ValueError(f"step {self.name} has {key}, which a step of its kind cannot use")
        for key, template in self.templates():
            known = ["input", "messages", "steps"]
            known += ["item", "index"] if self.for_each and key not in ("when", "for_each") else []
            for name in sorted(template.variables - set(known)):
                raise ValueError(
                    f"{key} of step {self.name} uses {name}; it has {', '.join(known)}"
                )
            if template.fields_of("steps") is None:
                raise ValueError(f"{key} of step {self.name} must name each step, as steps.NAME")
        return self


class PipelineSettings(Section):
    steps: Annotated[tuple[StepSettings, ...], Field(min_length=1, max_length=100)]
    timeout: Duration | None = None

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        names = [step.name for step in self.steps]
        if name := repeated(names):
            raise ValueError(f"two steps are named {name}; give each its own name")
        for step in self.steps:
            for name in sorted(step.needs - set(names)):
                hint = f"; the steps are {', '.join(names)}"
                if any(each.startswith(f"{name}-") for each in names):
                    hint = '; write a name with a hyphen as steps["NAME"]'
                raise ValueError(f"step {step.name} uses the unknown step {name}{hint}")
        graph = {step.name: set(step.needs) for step in self.steps}
        graph[names[-1]] |= set(names[:-1])  # the last step answers, so it comes after all
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as cycle:
            raise ValueError(f"the steps form a cycle: {' -> '.join(cycle.args[1])}") from None
        return self
