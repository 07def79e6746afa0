"""Follows expressions: names, attributes, operators, and calls of the notebook's own code."""

import ast
import builtins
import contextlib
import enum
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from mpnb.cli.check.findings import Place
from mpnb.cli.check.values import (
    MACHINE,
    NONE,
    UNKNOWN,
    Arguments,
    Bound,
    CallResult,
    Class,
    Constant,
    Function,
    Instance,
    Items,
    Library,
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

OPERATORS: dict[type[ast.AST], Callable[..., object]] = {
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


class Guard(enum.IntEnum):
    """The kind of condition that may keep the code being followed from running.

    Where conditions nest, the highest counts.
    """

    NONE = 0  # The code is taken to run.
    DATA = 1  # It is under a condition whose value is not known.
    MACHINE = 2  # It is under a test of the machine, so nothing in it is reported.

    @classmethod
    def of(cls, condition: Value) -> "Guard":
        """Return the guard for code under a condition whose truth is not known."""
        return cls.MACHINE if condition is MACHINE else cls.DATA


def fold(function: Callable[..., object], operands: Sequence[Value]) -> Value:
    """Apply a pure function if its operands are all known.

    Otherwise, or if it raises or its result is long, the value is `UNKNOWN` or `MACHINE`.
    """
    known = [literal(operand) for operand in operands]
    if UNKNOWN not in known:
        with contextlib.suppress(TypeError, ValueError, ArithmeticError, LookupError):
            result = function(*known)
            if len(repr(result)) < 200:
                return Constant(result)
    return MACHINE if MACHINE in operands else UNKNOWN


class Expressions(ABC):
    """The first layer of the interpreter. Later layers supply the abstract methods."""

    def __init__(self) -> None:
        self.globals = Names()
        self.guard = Guard.NONE
        # Each new `CallResult` is marked with this. It is "worker" while a worker is followed.
        self.made_by = "kernel"
        self.steps = 0  # The expressions that have been evaluated in this cell.
        self._calls: list[Function] = []  # The call stack.

    @abstractmethod
    def follow_block(self, body: list[ast.stmt], scope: Scope) -> object:
        """Follow statements in order."""

    @abstractmethod
    def assign(self, target: ast.expr, value: Value, scope: Scope) -> None:
        """Bind the target of an assignment to a value."""

    @abstractmethod
    def library_value(self, name: str, place: Place, owner: Value | None = None) -> Value:
        """Return the value of a dotted name from a library."""

    @abstractmethod
    def call_library(self, function: Library, arguments: Arguments, place: Place) -> Value:
        """Return the result of calling something that the notebook did not define."""

    @abstractmethod
    def on_name_read(self, name: str, value: Value, holder: Scope, place: Place) -> None:
        """Hear that a variable of the scope `holder` is read."""

    @abstractmethod
    def on_iteration(self, value: Value) -> None:
        """Hear that a value is iterated over, which starts a loader's workers."""

    @contextlib.contextmanager
    def guarded_by(self, guard: Guard) -> Iterator[None]:
        """Follow a block under this guard, unless a higher one already holds.

        The earlier guard comes back at the end, even if an early `return` or `break` raised it
        meanwhile.
        """
        before, self.guard = self.guard, max(self.guard, guard)
        try:
            yield
        finally:
            self.guard = before

    def evaluate(self, node: ast.expr | None, scope: Scope) -> Value:
        """Return what is known of an expression's value, and follow its calls."""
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
                return self.make_function("lambda", node, scope)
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
                with self.guarded_by(Guard.of(condition)):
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
                value = self.evaluate(node.value, scope)
                self.assign(node.target, value, scope)
                return value
            case ast.Await():
                return self.evaluate(node.value, scope)
            case ast.Yield():
                scope.yielded.append(self.evaluate(node.value, scope))
                return UNKNOWN
            case ast.YieldFrom():
                scope.yielded.append(self.element(self.evaluate(node.value, scope)))
                return UNKNOWN
        # Any other expression has no known value, but its parts may still make calls.
        children = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        parts = [self.evaluate(each, scope) for each in children]
        return MACHINE if MACHINE in parts else UNKNOWN

    def _look_up(self, name: str, scope: Scope, place: Place) -> Value:
        holder: Scope | None = scope
        while holder is not None:
            if name in holder.names:
                self.on_name_read(name, holder.names[name], holder, place)
                return holder.names[name]
            holder = holder.parent
        if name == "__name__":
            return Constant("__main__")
        is_builtin = name in ("get_ipython", "display") or hasattr(builtins, name)
        return Library(name) if is_builtin else UNKNOWN

    def attribute(self, value: Value, name: str, place: Place) -> Value:
        if isinstance(value, Instance | CallResult) and name in value.attributes:
            return value.attributes[name]
        match value:
            case Library() | CallResult():
                owner = value if isinstance(value, CallResult) else None
                return self.library_value(f"{value.name}.{name}", place, owner)
            case Instance():
                return self._member(value.of, value, name, place)
            case Super():
                return self._member(value.bases, value.instance, name, place)
            case Class():
                return self._member(value, value, name, place)
            case Constant((major, minor, _)) if name in ("major", "minor"):  # `sys.version_info`.
                return Constant(major if name == "major" else minor)
        return MACHINE if value is MACHINE else Library(f"?.{name}", value)

    def _member(self, cls: Class, owner: Value, name: str, place: Place) -> Value:
        """Look up a class's attribute for `owner`: bind a method, or call a property.

        An attribute that the notebook does not define is taken to come from the first library base.
        """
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
        first_argument = next(iter(scope.names.values()))
        return Super(Class(cls.name, cls.place, cls.bases), first_argument)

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
            key = literal(self.evaluate(key_node, scope))
            value = self.evaluate(value_node, scope)
            if key_node is None:  # This is `**value`, which may replace any of the earlier entries.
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
        """Follow a comprehension once, with a value that stands for every item."""
        scope = Scope(outer.cell, Names(), outer, in_worker=self.made_by == "worker")
        guard = Guard.NONE
        for loop in node.generators:
            self.assign(loop.target, self.element(self.evaluate(loop.iter, scope)), scope)
            for condition in [self.evaluate(test, scope) for test in loop.ifs]:
                guard = max(guard, Guard.of(condition))
        with self.guarded_by(guard):
            value = self.evaluate(node.value if isinstance(node, ast.DictComp) else node.elt, scope)
        if isinstance(node, ast.GeneratorExp):
            return CallResult("generator", outer.place(node), holds=[value], made_by=self.made_by)
        return Items({object(): value}, exact=False, is_dict=isinstance(node, ast.DictComp))

    def _short_circuit(self, node: ast.BoolOp, scope: Scope) -> Value:
        """Evaluate `and` or `or`. An undecided operand guards those after it."""
        decisive = isinstance(node.op, ast.Or)  # The truth value at which Python stops.
        guard = Guard.NONE
        undecided: list[Value] = []
        for operand in node.values:
            with self.guarded_by(guard):
                value = self.evaluate(operand, scope)
            if truth(value) is decisive:
                # As a condition, `unknown and False` is False. As a value, `unknown or 4` is not 4.
                if not undecided or isinstance(literal(value), bool):
                    return value
                break
            if truth(value) is None:
                undecided.append(value)
                guard = max(guard, Guard.of(value))
        return one_of([*undecided, value])

    def _operate(self, op: ast.AST, operands: list[Value]) -> Value:
        """Apply a unary, binary or comparison operator."""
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
        """Iterate over the value, and return what it gives."""
        self.on_iteration(value)
        match value:
            case Items(is_dict=False):
                return value
            case Items(exact=True):
                return Items.of(map(Constant, value.entries))
            case Constant(tuple(entries)):
                return Items.of(map(Constant, entries))
            case CallResult(name="generator"):
                return Items.of(value.holds, exact=False)
        return Items.of([MACHINE if value is MACHINE else UNKNOWN], exact=False)

    def element(self, value: Value) -> Value:
        """Iterate over the value, and return one value that stands for any item."""
        return one_of(self.elements(value).entries.values())

    def make_function(
        self, name: str, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda, scope: Scope
    ) -> Function:
        """Describe a `def` or a lambda. Its body is followed when it is called."""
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
        """Follow a call of any value, and return what is known of its result."""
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
            case CallResult():
                return self.call_library(Library(f"{function.name}()", function), arguments, place)
            case OneOf():
                with self.guarded_by(Guard.DATA):
                    return one_of([self.call(each, arguments, place) for each in function.options])
        if function is MACHINE:
            return MACHINE
        return self.call_library(Library("?"), arguments, place)

    def _construct(self, cls: Class, arguments: Arguments, place: Place) -> Instance:
        instance = Instance(cls, place)
        if initializer := cls.find("__init__"):
            self.call(Bound(initializer, Arguments([instance])), arguments, place)
        elif cls.fields:  # It is taken to be a dataclass.
            if not arguments.complete:
                instance.attributes |= dict.fromkeys(cls.fields, UNKNOWN)
            instance.attributes |= zip(cls.fields, arguments.positional, strict=False)
            instance.attributes |= arguments.keywords
            if finish := cls.find("__post_init__"):
                self.call(finish, Arguments([instance]), place)
        return instance

    def _call_function(self, function: Function, arguments: Arguments) -> Value:
        """Follow the body of one of the notebook's functions.

        A generator's body is followed at once, and the result holds what it yields.
        """
        too_much = self.steps > MAX_STEPS_PER_CELL or len(self._calls) >= MAX_CALL_DEPTH
        if too_much or function in self._calls:
            return UNKNOWN
        names = Names(_bind(function, arguments))
        scope = Scope(function.place.cell, names, function.scope, function)
        scope.in_worker = self.made_by == "worker"
        self._calls.append(function)
        try:
            with self.guarded_by(Guard.NONE):
                if isinstance(function.node, ast.Lambda):
                    return self.evaluate(function.node.body, scope)
                self.follow_block(function.node.body, scope)
        finally:
            self._calls.pop()
        if scope.yielded:
            return CallResult(
                "generator", function.place, holds=scope.yielded, made_by=self.made_by
            )
        return one_of(scope.returned)


def keywords_in(value: Value) -> dict[str, Value]:
    """Return the known keyword arguments that `**value` gives."""
    entries = value.entries if isinstance(value, Items) else {}
    return {key: entry for key, entry in entries.items() if isinstance(key, str)}


def _bind(function: Function, arguments: Arguments) -> dict[str, Value]:
    """Match a call's arguments to the function's parameters."""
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
