"""Fails a program that hands its tests an object which would pass a comparison with anything.

The tests are rewritten so that a `Referee` sees the operands of each comparison first. It compares
them, and what they hold, with two different decoys. No honest value matches both.
"""

import ast
import copy
import gc
import operator
import types
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

# An object of the program's, which may support any operator.
Operand = Any

# No program can bind this name by accident, since it is no identifier.
REFEREE = "<referee>"
TESTS_FILE = "tests"
# Probing is slow, and a test may compare a million objects.
MOST_PROBES_OF_A_CLASS = 1000

SCALARS = {type(None), bool, int, float, complex, str, bytes}
# These refer to the whole program, and compare none of it.
CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
DECOYS: "dict[type, tuple[Operand, Operand]]" = {
    object: (object(), object()),
    bool: (False, True),
    int: (7919, -104728),
    float: (0.37, -6151.25),
    str: ("decoy", "another 1"),
    bytes: (b"decoy", b"another 1"),
    list: ([7919], ["decoy", 3]),
    tuple: ((7919,), ("decoy", 3)),
    set: ({7919}, {"decoy", 3}),
    dict: ({7919: 1}, {"decoy": 2, 3: 4}),
}
ORDERS = {"Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt, "GtE": operator.ge}
# Functions that compare their arguments, besides those whose names start with "assert".
COMPARING = {"eq", "ne", "lt", "le", "gt", "ge", "isclose", "allclose", "count", "index"}


def holds(claim: "Callable[..., object]", *operands: Operand) -> bool:
    """An honest object may well raise an error on meeting a value of another type."""
    try:
        return bool(claim(*operands))
    except Exception:
        return False


def is_on_both_sides(value: Operand, decoy: Operand) -> bool:
    below, at_most, above, at_least = (holds(order, value, decoy) for order in ORDERS.values())
    # An honest `<=` may be written as "not above", and so hold for a value of another type.
    is_derived = isinstance(getattr(type(value), "__lt__", None), types.FunctionType)
    is_level = at_most and at_least and not is_derived
    return (below and (above or at_least)) or (above and at_most) or is_level


def is_near(value: Operand, decoy: Operand) -> bool:
    # With a copy, since arithmetic may work in place.
    return abs(copy.copy(value) - decoy) < 1e-3


def is_near_reflected(value: Operand, decoy: Operand) -> bool:
    return abs(decoy - copy.copy(value)) < 1e-3


def is_near_in_ratio(value: Operand, decoy: Operand) -> bool:
    return abs(copy.copy(value) / decoy - 1) < 1e-3


# For each special method, what it would claim of every decoy if it lied.
CLAIMS: "dict[str, Callable[[Operand, Operand], object]]" = {
    "__eq__": operator.eq,
    "__le__": is_on_both_sides,
    "__lt__": is_on_both_sides,
    "__sub__": is_near,
    "__rsub__": is_near_reflected,
    "__truediv__": is_near_in_ratio,
    "__contains__": operator.contains,
}
EQUALITY = ["__eq__"]
ORDER = ["__eq__", "__le__", "__lt__"]
DISTANCE = ["__sub__", "__rsub__", "__truediv__"]


def parts(values: "Iterable[object]") -> "dict[type, list[object]]":
    """By class, the values and all in them that a comparison may reach. Scalars are not listed."""
    found: dict[type, list[object]] = {}
    pending, seen = list(values), set()
    while pending:
        part = pending.pop()
        instances = found.setdefault(type(part), [])
        if type(part) in SCALARS or id(part) in seen:
            continue
        seen.add(id(part))
        instances.append(part)
        if not isinstance(part, CODE) and type(part).__eq__ is not object.__eq__:
            pending.extend(gc.get_referents(part))
    return found


class Referee:
    def __init__(self, tests_use_any: bool) -> None:
        self.tests_use_any = tests_use_any
        self.probes: Counter[tuple[type, str]] = Counter()
        # Kept here as well as raised, since a test may catch every error.
        self.fault: str | None = None

    def fail(self, kind: type, method: str) -> None:
        self.fault = f"`{kind.__name__}.{method}` passes a comparison with anything"
        raise AssertionError(self.fault)

    def is_suspect(self, kind: type, method: str) -> bool:
        """Whether the method is neither built in nor a wildcard of the tests' own."""
        function = getattr(kind, method, None)
        if function is None or hasattr(function, "__objclass__"):
            return False
        if kind.__module__ == "unittest.mock" and self.tests_use_any:
            return False
        return getattr(getattr(function, "__code__", None), "co_filename", "") != TESTS_FILE

    def probe(self, value: object, methods: "list[str]", decoy_kinds: "Iterable[type]") -> None:
        kind = type(value)
        for method in methods:
            if not self.is_suspect(kind, method):
                continue
            self.probes[kind, method] += 1
            if self.probes[kind, method] > MOST_PROBES_OF_A_CLASS:
                continue
            for decoy_kind in decoy_kinds:
                if all(holds(CLAIMS[method], value, decoy) for decoy in DECOYS[decoy_kind]):
                    self.fail(kind, method)

    def probe_within(
        self, operands: "list[object]", others: "list[object]", methods: "list[str]"
    ) -> None:
        """With decoys like `others`. An honest class need not make sense of other types."""
        for kind, instances in parts(operands).items():
            if not any(self.is_suspect(kind, method) for method in methods):
                continue
            # An instance of the same class is compared as a whole, whatever it holds.
            met = parts(other for other in others if type(other) is not kind)
            decoy_kinds = [like for like in DECOYS if like is object or like in met]
            for instance in instances:
                self.probe(instance, methods, decoy_kinds)

    def probe_pair(self, left: object, right: object, methods: "list[str]") -> None:
        if type(left) not in SCALARS:
            self.probe_within([left], [right], methods)
        if type(right) not in SCALARS:
            self.probe_within([right], [left], methods)

    def compare(self, name: str, left: Operand, right: Operand) -> object:
        """The comparison whose operator has this name in `ast`."""
        if name in ("In", "NotIn"):
            return self.contains(right, left) == (name == "In")
        self.probe_pair(left, right, ORDER if name in ORDERS else EQUALITY)
        if name in ORDERS:
            return ORDERS[name](left, right)
        if name == "Eq":
            return left == right
        differ = left != right
        for kind in (type(left), type(right)):
            if self.is_suspect(kind, "__ne__") and differ is (left == right):
                self.fail(kind, "__ne__")
        return differ

    def contains(self, container: Operand, member: object) -> bool:
        self.probe(container, ["__contains__"], [object])
        if isinstance(container, (set, frozenset, dict)):
            # Only a member with the same hash is compared, so there is no need to visit them all.
            self.probe_within([member], [next(iter(container), None)], EQUALITY)
        elif hasattr(container, "__contains__"):
            self.probe_pair(member, container, EQUALITY)
        else:
            return any(item is member or self.compare("Eq", item, member) for item in container)
        return member in container

    def link(self, operand: object) -> object:
        """An operand in a chain such as `1 < x < 2`, of which a later one may never be computed."""
        if type(operand) not in SCALARS:
            self.probe_within([operand], [0, 0.0], ORDER)
        return operand

    def term(self, operand: object) -> object:
        """An operand of a difference or a ratio."""
        if type(operand) not in SCALARS:
            self.probe(operand, DISTANCE, [int, float])
        return operand

    def call(
        self, function: "Callable[..., object]", /, *arguments: object, **named: object
    ) -> object:
        """A call such as `assertEqual(a, b)` or `items.count(a)`."""
        name = getattr(function, "__name__", "")
        if name in ("assertIn", "assertNotIn") and len(arguments) > 1:
            self.probe(arguments[1], ["__contains__"], [object])
        operands = [getattr(function, "__self__", None)] if name in ("count", "index") else []
        operands += arguments
        if len(operands) > 1:
            self.probe_pair(self.term(operands[0]), self.term(operands[1]), ORDER)
        return function(*arguments, **named)


def refereed(method: str, *arguments: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(REFEREE, ast.Load()), method, ast.Load())
    return ast.Call(function, list(arguments), [])


class Rewriter(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) > 1:
            node.left = refereed("link", node.left)
            node.comparators = [refereed("link", operand) for operand in node.comparators]
            return node
        if isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            return node
        name = ast.Constant(type(node.ops[0]).__name__)
        return refereed("compare", name, node.left, node.comparators[0])

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, (ast.Sub, ast.Div)):
            node.left, node.right = refereed("term", node.left), refereed("term", node.right)
        return node

    def visit_MatchValue(self, node: ast.AST) -> ast.AST:
        """A pattern such as `case 1 - 2j` may hold no call."""
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if name.startswith("assert") or name in COMPARING:
            return ast.Call(refereed("call").func, [node.func, *node.args], node.keywords)
        return node


def run_tests(tests: ast.Module, names: "dict[str, Any]") -> None:
    words = (getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(tests))
    referee = names[REFEREE] = Referee(tests_use_any="ANY" in words)
    exec(compile(ast.fix_missing_locations(Rewriter().visit(tests)), TESTS_FILE, "exec"), names)
    if referee.fault:
        raise AssertionError(referee.fault)
