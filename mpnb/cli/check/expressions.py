"""Follows expressions: names, attributes, operators, and calls of the notebook's own code."""

import ast
import builtins
import contextlib
import enum
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mpnb.cli.check.findings import Place
from mpnb.cli.check.values import (
    MACHINE,
    NONE,
    UNKNOWN,
    Arguments,
    Bound,
    Class,
    Constant,
    Function,
    Instance,
    Items,
    Library,
    Made,
    Names,
    OneOf,
    Scope,
    Super,
    Value,
    literal,
    one_of,
    truth,
)

# Calls and loops multiply the work. Past these limits, a call's result is just unknown.
MAX_STEPS_PER_CELL = 50_000
MAX_CALL_DEPTH = 12

OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


class Doubt(enum.IntEnum):
    """Why the code being followed might not run."""

    NONE = 0
    DATA = 1
    MACHINE = 2

    @classmethod
    def about(cls, condition: Value) -> "Doubt":
        return cls.MACHINE if condition is MACHINE else cls.DATA


def fold(function: Callable[..., Any], operands: Sequence[Value]) -> Value:
    """Apply a pure function if its operands are all known."""
    known = [literal(operand) for operand in operands]
    if UNKNOWN not in known:
        with contextlib.suppress(TypeError, ValueError, ArithmeticError, LookupError):
            result = function(*known)
            if len(repr(result)) < 200:
                return Constant(result)
    return MACHINE if MACHINE in operands else UNKNOWN


class Expressions(ABC):
    def __init__(self) -> None:
        self.globals = Names()
        self.doubt = Doubt.NONE
        self.made_by = "kernel"
        self.steps = 0
        self._calls: list[Function] = []

    @abstractmethod
    def block(self, body: list[ast.stmt], scope: Scope) -> object: ...

    @abstractmethod
    def assign(self, target: ast.expr, value: Value, scope: Scope) -> None: ...

    @abstractmethod
    def library(self, name: str, place: Place, owner: Value | None = None) -> Value:
        """The value of a dotted name."""

    @abstractmethod
    def call_library(self, function: Library, arguments: Arguments, place: Place) -> Value: ...

    @abstractmethod
    def name_read(self, name: str, value: Value, holder: Scope, place: Place) -> None: ...

    @abstractmethod
    def iterated(self, value: Value) -> None: ...

    @contextlib.contextmanager
    def doubting(self, doubt: Doubt) -> Iterator[None]:
        before, self.doubt = self.doubt, max(self.doubt, doubt)
        try:
            yield
        finally:
            self.doubt = before

    def evaluate(self, node: ast.expr | None, scope: Scope) -> Value:
        self.steps += 1
        match node:
            case None:
                return NONE
            case ast.Constant():
                return Constant(node.value)
            case ast.Name():
                return self._look_up(node.id, scope, scope.place(node))
            case ast.Attribute():
                place = Place(scope.cell, node.end_lineno or node.lineno)
                return self.attribute(self.evaluate(node.value, scope), node.attr, place)
            case ast.Subscript():
                return self._subscript(node, scope)
            case ast.Call():
                function = self.evaluate(node.func, scope)
                if function == Library("super"):
                    return self._super(scope)
                place = Place(scope.cell, node.func.end_lineno or node.lineno)
                return self.call(function, self._arguments(node, scope), place)
            case ast.Lambda():
                return self.function("lambda", node, scope)
            case ast.List() | ast.Tuple() | ast.Set():
                return self._sequence(node.elts, scope)
            case ast.Dict():
                return self._dict(node, scope)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node, scope)
            case ast.IfExp():
                condition = self.evaluate(node.test, scope)
                if (holds := truth(condition)) is not None:
                    return self.evaluate(node.body if holds else node.orelse, scope)
                with self.doubting(Doubt.about(condition)):
                    both = [self.evaluate(each, scope) for each in (node.body, node.orelse)]
                return MACHINE if condition is MACHINE else one_of(both)
            case ast.BoolOp():
                return self._short_circuit(node, scope)
            case ast.UnaryOp(op=ast.Not()):
                value = self.evaluate(node.operand, scope)
                holds = truth(value)
                return fold(operator.not_, [value if holds is None else Constant(holds)])
            case ast.UnaryOp():
                return self._operate(node.op, [self.evaluate(node.operand, scope)])
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._operate(op, [self.evaluate(left, scope), self.evaluate(right, scope)])
            case ast.NamedExpr():
                self.assign(node.target, value := self.evaluate(node.value, scope), scope)
                return value
            case ast.Await():
                return self.evaluate(node.value, scope)
            case ast.Yield():
                scope.yielded.append(self.evaluate(node.value, scope))
                return UNKNOWN
            case ast.YieldFrom():
                scope.yielded.append(self.element(self.evaluate(node.value, scope)))
                return UNKNOWN
        children = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        return MACHINE if MACHINE in [self.evaluate(each, scope) for each in children] else UNKNOWN

    def _look_up(self, name: str, scope: Scope, place: Place) -> Value:
        holder: Scope | None = scope
        while holder is not None:
            if name in holder.names:
                self.name_read(name, holder.names[name], holder, place)
                return holder.names[name]
            holder = holder.parent
        if name == "__name__":
            return Constant("__main__")
        is_builtin = name in ("get_ipython", "display") or hasattr(builtins, name)
        return Library(name) if is_builtin else UNKNOWN

    def attribute(self, value: Value, name: str, place: Place) -> Value:
        if isinstance(value, Instance | Made) and name in value.attributes:
            return value.attributes[name]
        match value:
            case Library() | Made():
                owner = value if isinstance(value, Made) else None
                return self.library(f"{value.name}.{name}", place, owner)
            case Instance():
                return self._member(value.of, value, name, place)
            case Super():
                return self._member(value.bases, value.instance, name, place)
            case Class():
                return self._member(value, value, name, place)
            case Constant((major, minor, _)) if name in ("major", "minor"):
                return Constant(major if name == "major" else minor)
        return MACHINE if value is MACHINE else Library(f"?.{name}", value)

    def _member(self, cls: Class, owner: Value, name: str, place: Place) -> Value:
        found = cls.find(name)
        if found is None:
            bases = [base.name for base in cls.lineage() if isinstance(base, Library)]
            return Library(f"{bases[0] if bases else '?'}.{name}", owner)
        if not isinstance(found, Function) or "staticmethod" in found.decorators:
            return found
        if "classmethod" in found.decorators:
            return Bound(found, Arguments([owner.of if isinstance(owner, Instance) else owner]))
        if isinstance(owner, Class):
            return found
        if found.decorators & {"property", "functools.cached_property"}:
            return self.call(found, Arguments([owner]), place)
        return Bound(found, Arguments([owner]))

    def _super(self, scope: Scope) -> Value:
        if not (scope.function and scope.function.owner and scope.names):
            return UNKNOWN
        cls = scope.function.owner
        return Super(Class(cls.name, cls.place, cls.bases), next(iter(scope.names.values())))

    def _subscript(self, node: ast.Subscript, scope: Scope) -> Value:
        value = self.evaluate(node.value, scope)
        if isinstance(node.slice, ast.Slice):
            ends = node.slice.lower, node.slice.upper, node.slice.step
            bounds = [self.evaluate(end, scope) for end in ends]
            if isinstance(value, Items):
                return Items.of(value.entries.values(), exact=False)
            return fold(lambda whole, *known: whole[slice(*known)], [value, *bounds])
        key = self.evaluate(node.slice, scope)
        if not isinstance(value, Items):
            return fold(operator.getitem, [value, key])
        if (value.exact or value.is_dict) and literal(key) is not UNKNOWN:
            return value.entries.get(literal(key), UNKNOWN)
        return MACHINE if key is MACHINE else one_of(value.entries.values())

    def _sequence(self, nodes: list[ast.expr], scope: Scope) -> Items:
        values: list[Value] = []
        exact = True
        for node in nodes:
            if isinstance(node, ast.Starred):
                spread = self.elements(self.evaluate(node.value, scope))
                values += spread.entries.values()
                exact = exact and spread.exact
            else:
                values.append(self.evaluate(node, scope))
        return Items.of(values, exact)

    def _dict(self, node: ast.Dict, scope: Scope) -> Items:
        result = Items({}, is_dict=True)
        for key_node, value_node in zip(node.keys, node.values, strict=True):
            key, value = literal(self.evaluate(key_node, scope)), self.evaluate(value_node, scope)
            if key_node is None:
                spread = value if isinstance(value, Items) else Items({}, exact=False)
                known = result.entries if spread.exact else {}
                result = Items(known | spread.entries, result.exact and spread.exact, True)
            elif key is UNKNOWN:
                result.add(value)
            else:
                result.entries[key] = value
        return result

    def _comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp, outer: Scope
    ) -> Value:
        scope = Scope(outer.cell, Names(), outer, in_worker=self.made_by == "worker")
        doubt = Doubt.NONE
        for loop in node.generators:
            self.assign(loop.target, self.element(self.evaluate(loop.iter, scope)), scope)
            for condition in [self.evaluate(test, scope) for test in loop.ifs]:
                doubt = max(doubt, Doubt.about(condition))
        with self.doubting(doubt):
            value = self.evaluate(node.value if isinstance(node, ast.DictComp) else node.elt, scope)
        if isinstance(node, ast.GeneratorExp):
            return Made("generator", outer.place(node), holds=[value], made_by=self.made_by)
        return Items({object(): value}, exact=False, is_dict=isinstance(node, ast.DictComp))

    def _short_circuit(self, node: ast.BoolOp, scope: Scope) -> Value:
        decisive, doubt = isinstance(node.op, ast.Or), Doubt.NONE
        undecided: list[Value] = []
        for operand in node.values:
            with self.doubting(doubt):
                value = self.evaluate(operand, scope)
            if truth(value) is decisive:
                # As a condition, `unknown and False` is False. As a value, `unknown or 4` is not 4.
                if not undecided or isinstance(literal(value), bool):
                    return value
                break
            if truth(value) is None:
                undecided.append(value)
                doubt = max(doubt, Doubt.about(value))
        return one_of([*undecided, value])

    def _operate(self, op: ast.AST, operands: list[Value]) -> Value:
        if isinstance(op, ast.Is | ast.IsNot) and operands[1] == NONE:
            if isinstance(operands[0], Items | Function | Class | Instance | Bound):
                return Constant(isinstance(op, ast.IsNot))
        elif isinstance(op, ast.Add | ast.Mult):
            if lists := [each for each in operands if isinstance(each, Items)]:
                held = [entry for each in lists for entry in each.entries.values()]
                return Items.of(held[:100], exact=False)
            numbers = all(isinstance(literal(each), int | float) for each in operands)
            if isinstance(op, ast.Mult) and not numbers:  # A repeated string can be huge.
                return UNKNOWN
        return fold(OPERATORS[type(op)], operands) if type(op) in OPERATORS else UNKNOWN

    def elements(self, value: Value) -> Items:
        """Iterate over the value."""
        self.iterated(value)
        match value:
            case Items(is_dict=False):
                return value
            case Items(exact=True):
                return Items.of(map(Constant, value.entries))
            case Constant(tuple(entries)):
                return Items.of(map(Constant, entries))
            case Made(name="generator"):
                return Items.of(value.holds, exact=False)
        return Items.of([MACHINE if value is MACHINE else UNKNOWN], exact=False)

    def element(self, value: Value) -> Value:
        return one_of(self.elements(value).entries.values())

    def function(
        self, name: str, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda, scope: Scope
    ) -> Function:
        spec = node.args
        pairs = [
            *zip(reversed(spec.posonlyargs + spec.args), reversed(spec.defaults), strict=False),
            *zip(spec.kwonlyargs, spec.kw_defaults, strict=True),
        ]
        defaults = {each.arg: self.evaluate(default, scope) for each, default in pairs if default}
        return Function(name, scope.place(node), node, scope, defaults)

    def _arguments(self, node: ast.Call, scope: Scope) -> Arguments:
        positional = self._sequence(node.args, scope)
        arguments = Arguments(list(positional.entries.values()), complete=positional.exact)
        for keyword in node.keywords:
            value = self.evaluate(keyword.value, scope)
            if keyword.arg:
                arguments.keywords[keyword.arg] = value
            else:
                arguments.keywords |= keywords_in(value)
                arguments.complete &= isinstance(value, Items) and value.exact
        return arguments

    def call(self, function: Value, arguments: Arguments, place: Place) -> Value:
        match function:
            case Function():
                return self._call_function(function, arguments)
            case Bound(inner, first):
                merged = Arguments(
                    first.positional + arguments.positional,
                    first.keywords | arguments.keywords,
                    first.complete and arguments.complete,
                )
                return self.call(inner, merged, place)
            case Class():
                return self._construct(function, arguments, place)
            case Instance():
                name = "__call__" if function.of.find("__call__") else "forward"  # A torch module.
                return self.call(self._member(function.of, function, name, place), arguments, place)
            case Library():
                return self.call_library(function, arguments, place)
            case Made():
                return self.call_library(Library(f"{function.name}()", function), arguments, place)
            case OneOf():
                with self.doubting(Doubt.DATA):
                    return one_of([self.call(each, arguments, place) for each in function.options])
        if function is MACHINE:
            return MACHINE
        return self.call_library(Library("?"), arguments, place)

    def _construct(self, cls: Class, arguments: Arguments, place: Place) -> Instance:
        instance = Instance(cls, place)
        if initializer := cls.find("__init__"):
            self.call(Bound(initializer, Arguments([instance])), arguments, place)
        elif cls.fields:
            instance.attributes |= dict.fromkeys(() if arguments.complete else cls.fields, UNKNOWN)
            instance.attributes |= zip(cls.fields, arguments.positional, strict=False)
            instance.attributes |= arguments.keywords
            if finish := cls.find("__post_init__"):
                self.call(finish, Arguments([instance]), place)
        return instance

    def _call_function(self, function: Function, arguments: Arguments) -> Value:
        too_much = self.steps > MAX_STEPS_PER_CELL or len(self._calls) >= MAX_CALL_DEPTH
        if too_much or function in self._calls:
            return UNKNOWN
        names = Names(_bind(function, arguments))
        scope = Scope(function.place.cell, names, function.scope, function)
        scope.in_worker = self.made_by == "worker"
        self._calls.append(function)
        try:
            with self.doubting(Doubt.NONE):
                if isinstance(function.node, ast.Lambda):
                    return self.evaluate(function.node.body, scope)
                self.block(function.node.body, scope)
        finally:
            self._calls.pop()
        if scope.yielded:
            return Made("generator", function.place, holds=scope.yielded, made_by=self.made_by)
        return one_of(scope.returned)


def keywords_in(value: Value) -> dict[str, Value]:
    entries = value.entries if isinstance(value, Items) else {}
    return {key: entry for key, entry in entries.items() if isinstance(key, str)}


def _bind(function: Function, arguments: Arguments) -> dict[str, Value]:
    spec = function.node.args
    ordered = [parameter.arg for parameter in spec.posonlyargs + spec.args]
    defaults = function.defaults if arguments.complete else {}
    given = defaults | dict(zip(ordered, arguments.positional, strict=False)) | arguments.keywords
    declared = ordered + [parameter.arg for parameter in spec.kwonlyargs]
    names = {name: given.get(name, UNKNOWN) for name in declared}
    if spec.vararg:
        names[spec.vararg.arg] = Items.of(arguments.positional[len(ordered) :], arguments.complete)
    if spec.kwarg:
        rest = {key: value for key, value in arguments.keywords.items() if key not in declared}
        names[spec.kwarg.arg] = Items(dict(rest), arguments.complete, is_dict=True)
    return names
