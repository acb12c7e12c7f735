"""Templates for pipelines and batches. The values put into them are never evaluated."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, ItemsView, Iterator, KeysView, Mapping, ValuesView
from contextlib import aclosing
from functools import partial
from io import StringIO
from time import monotonic
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.async_utils import auto_aiter
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

_IN_BRACES = re.compile(r"\s*\{\{(.*)\}\}\s*", re.DOTALL)


MAX_TEXT = 2**26
_TURN = 0.002
"""Seconds for which a render may keep the event loop."""
_TURN_BEGAN = "turn began"  # no template can spell this name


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


class _Pacing(NodeTransformer):
    """Sends whatever a template loops over through `_paced`, so that a long render can be ended."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "paced", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        if node.node and node.name in ("map", "select", "reject", "selectattr", "rejectattr"):
            node.node = nodes.Filter(node.node, "paced", [], [], None, None, lineno=node.lineno)
        return node


class _Listing(NodeTransformer):
    """Sends whatever a template prints through `_listed`."""

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        node.nodes = [
            each
            if isinstance(each, nodes.TemplateData)
            else nodes.Filter(each, "listed", [], [], None, None, lineno=each.lineno)
            for each in node.nodes
        ]
        return node


async def _listed(value: Any) -> Any:
    """What `map`, `select` or `reverse` gives would be printed as an address in memory."""
    if isinstance(value, AsyncIterator | Iterator | KeysView | ValuesView | ItemsView):
        return [item async for item in auto_aiter(value)]
    return value


@jinja2.pass_context  # or Jinja would run it on constants while compiling
async def _paced(context: Context, items: Any) -> AsyncIterator[Any]:
    turn: list[float] = context[_TURN_BEGAN]
    async for item in auto_aiter(items):
        if monotonic() - turn[0] > _TURN:
            await asyncio.sleep(0)
            turn[0] = monotonic()
        yield item


_ENVIRONMENT = _Environment(
    undefined=jinja2.StrictUndefined,
    finalize=as_text,
    keep_trailing_newline=True,
    enable_async=True,
)
_ENVIRONMENT.filters["paced"] = _paced
_ENVIRONMENT.filters["listed"] = _listed
_ENVIRONMENT.filters["tojson"] = partial(json.dumps, ensure_ascii=False)


class Template:
    def __init__(self, source: str):
        self.source = source
        try:
            self._tree = _ENVIRONMENT.parse(source)
            self._template = _compile(source)
            self.variables = meta.find_undeclared_variables(self._tree)
            lone = _IN_BRACES.fullmatch(source) if _is_one_piece(self._tree) else None
            self._expression = lone and _compile("{% set result = (" + lone[1].strip("-+") + ") %}")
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

    async def text(self, values: Mapping[str, object]) -> str:
        text = StringIO()
        try:
            async with aclosing(self._template.generate_async(_timed(values))) as pieces:
                async for piece in pieces:
                    if text.tell() + text.write(piece) > MAX_TEXT:
                        raise TemplateError(f"it gives over {MAX_TEXT:,} characters")
            return text.getvalue()
        except Exception as error:  # an expression can raise anything
            raise TemplateError(str(error)) from None

    async def value(self, values: Mapping[str, object]) -> Any:
        """A template that is one `{{ expression }}` keeps its type. Any other gives text."""
        if not self._expression:
            return await self.text(values)
        try:
            result = vars(await self._expression.make_module_async(_timed(values)))["result"]
            return json.loads(json.dumps(await _listed(result), default=list, allow_nan=False))
        except Exception as error:
            raise TemplateError(str(error)) from None


def _is_one_piece(tree: nodes.Template) -> bool:
    """Only the parser can tell the `}}` that ends an expression from that of nested objects."""
    match tree.body:
        case [nodes.Output(nodes=pieces)]:
            blank = sum(isinstance(e, nodes.TemplateData) and e.data.isspace() for e in pieces)
            return len(pieces) - blank == 1
    return False


def _compile(source: str) -> jinja2.Template:
    tree = _Listing().visit(_Pacing().visit(_ENVIRONMENT.parse(source)))
    return _ENVIRONMENT.from_string(tree.set_environment(_ENVIRONMENT))


def _timed(values: Mapping[str, object]) -> dict[str, object]:
    return {**values, _TURN_BEGAN: [monotonic()]}
