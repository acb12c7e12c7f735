"""Only `app/scheduling` may change the scheduler's objects."""

import ast
import re
from functools import cache

import pytest

from simulator.processes import ROOT

APP = ROOT / "app"
CONTAINER_WRITERS = {"append", "extend", "add", "discard", "remove", "pop", "clear", "update"}


def is_self(node):
    return isinstance(node, ast.Name) and node.id == "self"


def written(tree):
    """The attributes that are assigned or deleted, or that have an item assigned or deleted."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            while isinstance(node, ast.Subscript):
                node = node.value
            if isinstance(node, ast.Attribute):
                yield node


def classes_in(paths):
    trees = (ast.parse(path.read_text()) for path in paths)
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def fields_of(classes):
    assigned = {node.attr for kind in classes for node in written(kind) if is_self(node.value)}
    return assigned | {n.target.id for k in classes for n in k.body if isinstance(n, ast.AnnAssign)}


INSIDE = [*(APP / "scheduling").rglob("*.py")]
OUTSIDE = sorted(set(APP.rglob("*.py")) - set(INSIDE))
CLASSES = classes_in(INSIDE)
FIELDS = fields_of(CLASSES)
OWNERS = {kind.name.lower() for kind in CLASSES} | {"pool", "health", "slots", "memory", "speed"}
WRITERS = CONTAINER_WRITERS | {
    method.name
    for kind in CLASSES
    for method in kind.body
    if kind.name not in ("Scheduler", "Health", "Estimates")
    and isinstance(method, ast.FunctionDef)
    and any(written(method))
}


@cache
def ambiguous():
    """Other classes have these too, so they count only on something named like the scheduler's."""
    return FIELDS & fields_of(classes_in(OUTSIDE))


def is_the_schedulers(field):
    is_interface = re.search(r"scheduler\.(health|estimates)(\.on_\w+)?$", ast.unparse(field))
    if field.attr not in FIELDS or is_self(field.value) or is_interface:
        return False
    owner = re.findall(r"[a-z]+", re.sub(r"\[.*\]", "", ast.unparse(field.value)))[-1]
    return field.attr not in ambiguous() or not OWNERS.isdisjoint({owner, owner.removesuffix("s")})


def trespasses(source):
    tree = ast.parse(source)
    called_on = [
        node.func.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and node.func.attr in WRITERS
        and isinstance(node.func.value, ast.Attribute)
    ]
    return [ast.unparse(node) for node in (*written(tree), *called_on) if is_the_schedulers(node)]


@pytest.mark.parametrize(
    "source",
    [
        "lease.first_byte_at = 1",
        "self._lease.chunks_received += 1",
        "x, pool.backends[name].is_draining = 1, True",
        "each.queued_upstream = False",
        "pool.backends[name].settings = settings",
        "del backend.leases[lease]",
        "backend.leases.pop(lease)",
        "runner.slots.saw_at_once(2)",
        "backend.health.mark_down('x')",
    ],
)
def test_the_check_sees_each_kind_of_write(source):
    assert trespasses(source)


def test_nothing_outside_scheduling_writes_its_state():
    found = {str(path.relative_to(APP)): trespasses(path.read_text()) for path in OUTSIDE}
    assert {path: writes for path, writes in found.items() if writes} == {}
