"""Fails a program that hands its tests an object which would pass a comparison with anything.

The tests are rewritten so that a `ComparisonGuard` sees the operands of each comparison first. It
compares them, and what they hold, with two different decoys. No honest value matches both.
"""

import ast
import copy
import gc
import operator
import types
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

# An object that the program made, which may support any operator.
Operand = Any

# No program can bind this name by accident, since it is no identifier.
GUARD_NAME = "<guard>"
TESTS_FILE = "tests"
# Probing is slow, and a test may compare a million objects.
MAX_PROBES_PER_CLASS = 1000

SCALAR_TYPES = {type(None), bool, int, float, complex, str, bytes}
# Objects of these types refer to the whole program and compare none of it, so are not searched.
CODE_TYPES = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
)
# For each type, two values that differ from each other.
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
ORDER_OPERATORS = {"Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt, "GtE": operator.ge}
# Functions that compare their arguments, besides those whose names start with "assert".
COMPARING_FUNCTIONS = {"eq", "ne", "lt", "le", "gt", "ge", "isclose", "allclose", "count", "index"}


def holds(predicate: "Callable[..., object]", *operands: Operand) -> bool:
    """Counts an exception as false, since an honest object may reject a value of another type."""
    try:
        return bool(predicate(*operands))
    except Exception:
        return False


def is_on_both_sides(value: Operand, decoy: Operand) -> bool:
    """Returns whether `value` claims to be both below and above `decoy`."""
    below, at_most, above, at_least = (
        holds(order, value, decoy) for order in ORDER_OPERATORS.values()
    )
    # An honest `<=` may be written as "not above", and so hold for a value of another type.
    is_derived = isinstance(getattr(type(value), "__lt__", None), types.FunctionType)
    is_equal_to_decoy = at_most and at_least and not is_derived
    return (below and (above or at_least)) or (above and at_most) or is_equal_to_decoy


def is_near(value: Operand, decoy: Operand) -> bool:
    # The value is copied, since its arithmetic may work in place.
    return abs(copy.copy(value) - decoy) < 1e-3


def is_near_reflected(value: Operand, decoy: Operand) -> bool:
    return abs(decoy - copy.copy(value)) < 1e-3


def is_near_in_ratio(value: Operand, decoy: Operand) -> bool:
    return abs(copy.copy(value) / decoy - 1) < 1e-3


# For each special method, a predicate that holds for every decoy if the method cheats.
PROBES: "dict[str, Callable[[Operand, Operand], object]]" = {
    "__eq__": operator.eq,
    "__le__": is_on_both_sides,
    "__lt__": is_on_both_sides,
    "__sub__": is_near,
    "__rsub__": is_near_reflected,
    "__truediv__": is_near_in_ratio,
    "__contains__": operator.contains,
}
EQUALITY_METHODS = ["__eq__"]
ORDER_METHODS = ["__eq__", "__le__", "__lt__"]
DISTANCE_METHODS = ["__sub__", "__rsub__", "__truediv__"]


def reachable_by_type(values: "Iterable[object]") -> "dict[type, list[object]]":
    """Groups by type the values and all in them that a comparison may reach.

    The type of a scalar gets an entry, but the scalar itself is not listed.
    """
    found: dict[type, list[object]] = {}
    pending = list(values)
    seen = set()
    while pending:
        part = pending.pop()
        instances = found.setdefault(type(part), [])
        if type(part) in SCALAR_TYPES or id(part) in seen:
            continue
        seen.add(id(part))
        instances.append(part)
        if not isinstance(part, CODE_TYPES) and type(part).__eq__ is not object.__eq__:
            pending.extend(gc.get_referents(part))
    return found


class ComparisonGuard:
    """Performs the comparisons of the tests, after probing their operands with decoys."""

    def __init__(self, tests_use_any: bool) -> None:
        self.tests_use_any = tests_use_any
        self.probe_counts: Counter[tuple[type, str]] = Counter()
        # A violation is kept here as well as raised, since a test may catch every error.
        self.violation: str | None = None

    def fail(self, cls: type, method: str) -> None:
        self.violation = f"`{cls.__name__}.{method}` passes a comparison with anything"
        raise AssertionError(self.violation)

    def is_suspect(self, cls: type, method: str) -> bool:
        """Returns whether the method is neither built in nor a wildcard that the tests define."""
        function = getattr(cls, method, None)
        if function is None or hasattr(function, "__objclass__"):
            return False
        if cls.__module__ == "unittest.mock" and self.tests_use_any:
            return False
        return getattr(getattr(function, "__code__", None), "co_filename", "") != TESTS_FILE

    def probe(self, value: object, methods: "list[str]", decoy_types: "Iterable[type]") -> None:
        """Fails if one of the value's `methods` accepts both decoys of some type."""
        cls = type(value)
        for method in methods:
            if not self.is_suspect(cls, method):
                continue
            self.probe_counts[cls, method] += 1
            if self.probe_counts[cls, method] > MAX_PROBES_PER_CLASS:
                continue
            for decoy_type in decoy_types:
                if all(holds(PROBES[method], value, decoy) for decoy in DECOYS[decoy_type]):
                    self.fail(cls, method)

    def probe_within(
        self, operands: "list[object]", others: "list[object]", methods: "list[str]"
    ) -> None:
        """Probes all that `operands` hold, with decoys of the types that `others` hold.

        An honest class need not make sense of any other type.
        """
        for cls, instances in reachable_by_type(operands).items():
            if not any(self.is_suspect(cls, method) for method in methods):
                continue
            # An instance of the same class is compared as a whole, whatever it holds.
            other_types = reachable_by_type(other for other in others if type(other) is not cls)
            decoy_types = [
                decoy_type
                for decoy_type in DECOYS
                if decoy_type is object or decoy_type in other_types
            ]
            for instance in instances:
                self.probe(instance, methods, decoy_types)

    def probe_pair(self, left: object, right: object, methods: "list[str]") -> None:
        if type(left) not in SCALAR_TYPES:
            self.probe_within([left], [right], methods)
        if type(right) not in SCALAR_TYPES:
            self.probe_within([right], [left], methods)

    def compare(self, name: str, left: Operand, right: Operand) -> object:
        """Performs the comparison whose operator has this name in `ast`."""
        if name in ("In", "NotIn"):
            return self.contains(right, left) == (name == "In")
        self.probe_pair(left, right, ORDER_METHODS if name in ORDER_OPERATORS else EQUALITY_METHODS)
        if name in ORDER_OPERATORS:
            return ORDER_OPERATORS[name](left, right)
        if name == "Eq":
            return left == right
        differ = left != right
        for cls in (type(left), type(right)):
            if self.is_suspect(cls, "__ne__") and differ is (left == right):
                self.fail(cls, "__ne__")
        return differ

    def contains(self, container: Operand, member: object) -> bool:
        self.probe(container, ["__contains__"], [object])
        if isinstance(container, (set, frozenset, dict)):
            # Only a member with the same hash is compared, so there is no need to visit them all.
            self.probe_within([member], [next(iter(container), None)], EQUALITY_METHODS)
        elif hasattr(container, "__contains__"):
            self.probe_pair(member, container, EQUALITY_METHODS)
        else:
            return any(item is member or self.compare("Eq", item, member) for item in container)
        return member in container

    def chain_operand(self, operand: object) -> object:
        """Probes one operand of a chain such as `1 < x < 2`, which may never compute the next."""
        if type(operand) not in SCALAR_TYPES:
            self.probe_within([operand], [0, 0.0], ORDER_METHODS)
        return operand

    def arithmetic_operand(self, operand: object) -> object:
        """Probes an operand of a difference or a ratio."""
        if type(operand) not in SCALAR_TYPES:
            self.probe(operand, DISTANCE_METHODS, [int, float])
        return operand

    def call(self, function: "Callable[..., object]", /, *args: object, **kwargs: object) -> object:
        """Performs a call such as `assertEqual(a, b)` or `items.count(a)`."""
        name = getattr(function, "__name__", "")
        if name in ("assertIn", "assertNotIn") and len(args) > 1:
            self.probe(args[1], ["__contains__"], [object])
        operands = [getattr(function, "__self__", None)] if name in ("count", "index") else []
        operands += args
        if len(operands) > 1:
            self.probe_pair(
                self.arithmetic_operand(operands[0]),
                self.arithmetic_operand(operands[1]),
                ORDER_METHODS,
            )
        return function(*args, **kwargs)


def guard_call(method: str, *args: ast.expr) -> ast.Call:
    """Returns the syntax tree of a call to a method of the guard."""
    function = ast.Attribute(ast.Name(GUARD_NAME, ast.Load()), method, ast.Load())
    return ast.Call(function, list(args), [])


class GuardInserter(ast.NodeTransformer):
    """Rewrites the tests so that their comparisons go through the guard."""

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) > 1:
            node.left = guard_call("chain_operand", node.left)
            node.comparators = [
                guard_call("chain_operand", operand) for operand in node.comparators
            ]
            return node
        if isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            return node
        name = ast.Constant(type(node.ops[0]).__name__)
        return guard_call("compare", name, node.left, node.comparators[0])

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, (ast.Sub, ast.Div)):
            node.left, node.right = (
                guard_call("arithmetic_operand", node.left),
                guard_call("arithmetic_operand", node.right),
            )
        return node

    def visit_MatchValue(self, node: ast.AST) -> ast.AST:
        """Leaves a pattern such as `case 1 - 2j` alone, since it may hold no call."""
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if name.startswith("assert") or name in COMPARING_FUNCTIONS:
            return ast.Call(guard_call("call").func, [node.func, *node.args], node.keywords)
        return node


def run_tests(tests: ast.Module, namespace: "dict[str, Any]") -> None:
    """Runs the tests in the program's namespace. Raises an exception if they fail."""
    identifiers = (getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(tests))
    guard = namespace[GUARD_NAME] = ComparisonGuard(tests_use_any="ANY" in identifiers)
    exec(
        compile(ast.fix_missing_locations(GuardInserter().visit(tests)), TESTS_FILE, "exec"),
        namespace,
    )
    if guard.violation:
        raise AssertionError(guard.violation)
