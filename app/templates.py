"""Templates for pipelines and batches. The values put into them are never evaluated."""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

_LONE_EXPRESSION = re.compile(r"\s*\{\{((?:(?!\}\}).)*)\}\}\s*", re.DOTALL)


class TemplateError(ValueError):
    pass


def as_text(value: object) -> str:
    """Structures are shown as JSON, which models read better than Python."""
    if value is None:
        return ""
    if callable(value) and not isinstance(value, jinja2.Undefined):  # such as a text's `title`
        raise TemplateError(f"there is no field {getattr(value, '__name__', '')!r}")
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """`reply.items` means the field, when there is one, and not the dictionary's method."""
        if isinstance(obj, Mapping) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


_ENVIRONMENT = _Environment(
    undefined=jinja2.StrictUndefined, finalize=as_text, keep_trailing_newline=True
)
_ENVIRONMENT.filters["tojson"] = partial(json.dumps, ensure_ascii=False)


class Template:
    def __init__(self, source: str):
        self.source = source
        try:
            self._tree = _ENVIRONMENT.parse(source)
            self._template = _ENVIRONMENT.from_string(source)
            self.variables = meta.find_undeclared_variables(self._tree)
            lone = _LONE_EXPRESSION.fullmatch(source)
            self._expression = lone and _ENVIRONMENT.compile_expression(
                lone[1].strip("-"), undefined_to_none=False
            )
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"line {error.lineno} of the template: {error.message}") from None

    def __repr__(self) -> str:
        return repr(self.source)

    def fields_of(self, variable: str) -> list[str] | None:
        """The fields that it reads by name, or None if it uses the variable in any other way."""

        def is_variable(node: nodes.Node) -> bool:
            return isinstance(node, nodes.Name) and node.name == variable

        fields = [
            node.attr for node in self._tree.find_all(nodes.Getattr) if is_variable(node.node)
        ]
        fields += [
            str(node.arg.value)
            for node in self._tree.find_all(nodes.Getitem)
            if is_variable(node.node) and isinstance(node.arg, nodes.Const)
        ]
        called = (call.node for call in self._tree.find_all(nodes.Call))
        if any(isinstance(each, nodes.Getattr) and is_variable(each.node) for each in called):
            return None
        uses = sum(map(is_variable, self._tree.find_all(nodes.Name)))
        return list(dict.fromkeys(fields)) if len(fields) == uses else None

    def text(self, values: Mapping[str, object]) -> str:
        try:
            return self._template.render(values)
        except Exception as error:  # an expression can raise anything
            raise TemplateError(str(error)) from None

    def value(self, values: Mapping[str, object]) -> Any:
        """A template that is one `{{ expression }}` keeps its type. Any other gives text."""
        if not self._expression:
            return self.text(values)
        try:
            return json.loads(json.dumps(self._expression(values), default=list, allow_nan=False))
        except Exception as error:
            raise TemplateError(str(error)) from None
