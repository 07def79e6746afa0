"""Follows statements in order, taking only the branches that can be taken."""

import ast
import contextlib
import dataclasses
import enum
from abc import abstractmethod
from collections import ChainMap
from collections.abc import Iterator

from mpnb.cli.check.expressions import MAX_STEPS_PER_CELL, Expressions, Guard
from mpnb.cli.check.findings import Place
from mpnb.cli.check.values import (
    MACHINE,
    UNKNOWN,
    Arguments,
    CallResult,
    Class,
    Function,
    Instance,
    Items,
    Library,
    Scope,
    Value,
    literal,
    one_of,
    truth,
)

# What `from module import *` brings that matters to the check.
STAR_IMPORTS = {
    "multiprocessing": ["Pool", "Process", "cpu_count", "get_context", "set_start_method"],
    "concurrent.futures": ["ProcessPoolExecutor"],
    "torch.utils.data": ["DataLoader", "Subset", "random_split"],
}
CATCHING_MANAGERS = {"contextlib.suppress", "pytest.raises"}

Handler = tuple[set[str], list[ast.stmt]]  # The names that an `except` catches, and its body.


class Exit(enum.Enum):
    """How a block is sure to end, if not by reaching its last line."""

    LOOP = enum.auto()
    RETURN = enum.auto()
    RAISE = enum.auto()


class Caught(Exception):
    """Unwinds the interpreter to the notebook's handler for an exception that would be raised."""

    def __init__(self, handler: list[ast.stmt]) -> None:
        self.handler = handler


class Statements(Expressions):
    """The layer of the interpreter that knows control flow, assignment and definitions."""

    def __init__(self) -> None:
        super().__init__()
        self._handlers: list[Handler] = []  # Those around this point. The last is tried first.

    @abstractmethod
    def within_manager(self, manager: Value) -> contextlib.AbstractContextManager[object]:
        """Apply what a library's context manager changes, for its `with` block."""

    def handler_for(self, *exceptions: str) -> list[ast.stmt] | None:
        """Return the innermost enclosing `except` block that names one of these."""
        for names, body in reversed(self._handlers):
            if not names.isdisjoint(exceptions):
                return body
        return None

    def follow_block(self, body: list[ast.stmt], scope: Scope) -> Exit | None:
        """Follow statements in order, and return how they end early, if they do."""
        for node in body:
            if ending := self._statement(node, scope):
                return ending
        return None

    def _statement(self, node: ast.stmt, scope: Scope) -> Exit | None:
        match node:
            case ast.Expr():
                value = self.evaluate(node.value, scope)
                if isinstance(value, CallResult) and value.name in ("sys.exit", "exit", "quit"):
                    return Exit.RAISE
            case ast.Assign():
                value = self.evaluate(node.value, scope)
                for target in node.targets:
                    self.assign(target, value, scope)
            case ast.AnnAssign(value=ast.expr()):
                self.assign(node.target, self.evaluate(node.value, scope), scope)
            case ast.AugAssign():
                old, extra = self.evaluate(node.target, scope), self.evaluate(node.value, scope)
                if isinstance(old, Items) and not old.is_dict:
                    old.add(self.element(extra))
                else:  # Most likely a counter, in a loop that is not followed to its end.
                    self.assign(node.target, UNKNOWN, scope)
            case ast.Delete():
                for target in node.targets:
                    self.assign(target, UNKNOWN, scope)
            case ast.Import() | ast.ImportFrom():
                self._import(node, scope)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._define(node, self.make_function(node.name, node, scope), scope)
            case ast.ClassDef():
                self._define(node, self._class(node, scope), scope)
            case ast.Global():
                scope.global_names.update(node.names)
            case ast.If():
                condition = self.evaluate(node.test, scope)
                if (holds := truth(condition)) is not None:
                    return self.follow_block(node.body if holds else node.orelse, scope)
                return self._branches([node.body, node.orelse], scope, Guard.of(condition))
            case ast.Match():
                return self._match(node, scope)
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._loop(node, scope)
            case ast.With() | ast.AsyncWith():
                return self._with(node, scope)
            case ast.Try() | ast.TryStar():
                return self._try(node, scope)
            case ast.Assert():
                return Exit.RAISE if truth(self.evaluate(node.test, scope)) is False else None
            case ast.Return():
                value = self.evaluate(node.value, scope)
                scope.returned.append(MACHINE if self.guard is Guard.MACHINE else value)
                return Exit.RETURN
            case ast.Raise():
                return Exit.RAISE
            case ast.Break() | ast.Continue():
                return Exit.LOOP
        return None

    def _bind(self, name: str, value: Value, scope: Scope) -> None:
        if name in scope.global_names:
            self._store(self.globals, name, value)
        else:
            scope.names[name] = value

    def _store(self, holder: dict[str, Value], key: str, value: Value) -> None:
        """Set an attribute, an item or a variable that is declared `global`.

        Unlike local names, these are not put back after a branch that may not be taken. So under a
        guard, one that had another value is no longer known.
        """
        if self.guard and key in holder and holder[key] != value:
            value = MACHINE if self.guard is Guard.MACHINE else UNKNOWN
        holder[key] = value

    def assign(self, target: ast.expr, value: Value, scope: Scope) -> None:
        match target:
            case ast.Name():
                self._bind(target.id, value, scope)
            case ast.Starred():
                self.assign(target.value, UNKNOWN, scope)
            case ast.Tuple() | ast.List():
                items = self.elements(value)
                values = list(items.entries.values())
                if not items.exact or len(values) != len(target.elts):
                    values = [one_of(values)] * len(target.elts)
                for each, entry in zip(target.elts, values, strict=True):
                    self.assign(each, entry, scope)
            case ast.Attribute():
                owner = self.evaluate(target.value, scope)
                if isinstance(owner, Instance | Class | CallResult):
                    self._store(owner.attributes, target.attr, value)
                elif isinstance(owner, Library):
                    # The dot keeps this key apart from every variable.
                    self.globals[f"{owner.name}.{target.attr}"] = value
            case ast.Subscript():
                owner = self.evaluate(target.value, scope)
                key = literal(self.evaluate(target.slice, scope))
                if isinstance(owner, Items) and key is UNKNOWN:
                    owner.entries.clear()  # Any of them may be the one that was replaced.
                    owner.add(value)
                elif isinstance(owner, Items):
                    self._store(owner.entries, key, value)

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        place = scope.place(node)
        for alias in node.names:
            if isinstance(node, ast.Import):
                module = self.imported(alias.name, place)
                top = alias.name.partition(".")[0]
                self._bind(alias.asname or top, module if alias.asname else Library(top), scope)
                continue
            source = "." * node.level + (node.module or "")
            module = self.imported(source, place)
            names = STAR_IMPORTS.get(source, []) if alias.name == "*" else [alias.name]
            for name in names:
                self._bind(alias.asname or name, self.imported_from(module, name, place), scope)

    @abstractmethod
    def imported(self, module: str, place: Place) -> Value:
        """Return the value of a module that the notebook imports."""

    @abstractmethod
    def imported_from(self, module: Value, name: str, place: Place) -> Value:
        """Return the value that `from module import name` binds."""

    def _define(
        self,
        node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef,
        value: Value,
        scope: Scope,
    ) -> None:
        """Apply the decorators of a function or class, and bind its name.

        The notebook's own decorators are followed. A library's is only noted by its name.
        """
        for expression in reversed(node.decorator_list):
            decorator = self.evaluate(expression, scope)
            if isinstance(decorator, Function | Class | Instance):
                value = self.call(decorator, Arguments([value]), scope.place(expression))
                if isinstance(value, Function):  # The user knows the wrapper by this name.
                    value = dataclasses.replace(value, name=node.name, place=scope.place(node))
            elif isinstance(value, Function):
                name = decorator.name if isinstance(decorator, Library | CallResult) else "?"
                if name == "?.setter":
                    return  # The name goes on standing for the getter.
                value.decorators.add(name)
        self._bind(node.name, value, scope)

    def _class(self, node: ast.ClassDef, outer: Scope) -> Class:
        cls = Class(node.name, outer.place(node), [self.evaluate(b, outer) for b in node.bases])
        scope = Scope(outer.cell, cls.attributes, outer)
        self.follow_block(node.body, scope)
        for member in cls.attributes.values():
            if isinstance(member, Function) and member.scope is scope:
                member.owner, member.scope = cls, outer  # Methods do not see the class's names.
        inherited = [name for base in cls.bases if isinstance(base, Class) for name in base.fields]
        annotated = [each.target for each in node.body if isinstance(each, ast.AnnAssign)]
        cls.fields = inherited + [each.id for each in annotated if isinstance(each, ast.Name)]
        return cls

    def _branches(self, blocks: list[list[ast.stmt]], scope: Scope, guard: Guard) -> Exit | None:
        """Follow each of several blocks of which one runs, and merge the names that they bind."""
        names, outcomes, endings = scope.names, [], []
        for body in blocks:
            with self.guarded_by(guard), names.recording() as replaced:
                endings.append(self.follow_block(body, scope))
            bound = names.undo(replaced)
            if endings[-1] in (None, Exit.LOOP):
                outcomes.append(ChainMap(bound, names))
        rebound = [name for outcome in outcomes for name in outcome.maps[0]]
        for name in dict.fromkeys(rebound):
            first, *others = (outcome[name] for outcome in outcomes if name in outcome)
            if all(other is first or other == first for other in others):
                scope.names[name] = first
            else:
                scope.names[name] = MACHINE if guard is Guard.MACHINE else one_of([first, *others])
        if all(endings):
            return endings[0]
        if Exit.RETURN in endings or Exit.LOOP in endings:
            # The rest of the function or the loop runs only if that branch was not taken.
            self.guard = max(self.guard, guard)
        return None

    def _match(self, node: ast.Match, scope: Scope) -> Exit | None:
        subject = self.evaluate(node.subject, scope)
        for pattern in (each for case in node.cases for each in ast.walk(case.pattern)):
            if isinstance(pattern, ast.MatchAs | ast.MatchStar) and pattern.name:
                self._bind(pattern.name, UNKNOWN, scope)
        # Patterns are not worked out, and a known subject may well be the platform's name.
        guard = Guard.of(subject) if literal(subject) is UNKNOWN else Guard.MACHINE
        return self._branches([*(case.body for case in node.cases), []], scope, guard)

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While, scope: Scope) -> Exit | None:
        """Follow a `while` loop once, and a `for` loop for its first and last two items."""
        if isinstance(node, ast.While):
            rounds = [] if truth(self.evaluate(node.test, scope)) is False else [UNKNOWN]
        else:
            items = self.elements(self.evaluate(node.iter, scope))
            rounds = list(items.entries.values())
            if not rounds and not items.exact:
                rounds = [UNKNOWN]
            del rounds[2:-2]
        for value in rounds:
            if not isinstance(node, ast.While):
                self.assign(node.target, value, scope)
            with self.guarded_by(Guard.NONE):
                ending = self.follow_block(node.body, scope)
            if ending in (Exit.RETURN, Exit.RAISE):
                return ending
            if self.steps > MAX_STEPS_PER_CELL:
                break
        return self._branches([node.orelse, []], scope, Guard.DATA) if node.orelse else None

    def _with(self, node: ast.With | ast.AsyncWith, scope: Scope) -> Exit | None:
        place = scope.place(node)
        suppressed: list[ast.stmt] = []  # An empty handler, which is recognised by its identity.
        try:
            with contextlib.ExitStack() as stack:
                for item in node.items:
                    value = self.evaluate(item.context_expr, scope)
                    stack.enter_context(self.within_manager(value))
                    if isinstance(value, Instance):
                        enter = self.attribute(value, "__enter__", place)
                        value = self.call(enter, Arguments(), place)
                    elif isinstance(value, CallResult) and value.name == "generator":
                        value = self.element(value)
                    elif isinstance(value, CallResult) and value.name in CATCHING_MANAGERS:
                        names = _exception_names(Items.of(value.arguments.positional))
                        stack.enter_context(self._handling([(names, suppressed)]))
                    if item.optional_vars:
                        self.assign(item.optional_vars, value, scope)
                return self.follow_block(node.body, scope)
        except Caught as caught:
            if caught.handler is not suppressed:
                raise
            return None

    def _try(self, node: ast.Try | ast.TryStar, scope: Scope) -> Exit | None:
        """Follow a `try` statement.

        A handler is followed if the body is known to raise what it catches. If the body imports
        something or ends in a `raise`, each handler is followed as a branch that the machine may
        take.
        """
        handlers = [
            (_exception_names(self.evaluate(each.type, scope)), each.body) for each in node.handlers
        ]
        try:
            with self._handling(handlers):
                ending = self.follow_block(node.body, scope)
        except Caught as caught:
            if not any(caught.handler is body for _, body in handlers):
                raise
            ending = self.follow_block(caught.handler, scope)
        else:
            ending = ending or self.follow_block(node.orelse, scope)
            # Whether an import works is a fact about the machine, as in `import google.colab`.
            imports = any(isinstance(each, ast.Import | ast.ImportFrom) for each in node.body)
            if handlers and (imports or ending is Exit.RAISE):
                self._branches([[], *(body for _, body in handlers)], scope, Guard.MACHINE)
                ending = None if ending is Exit.RAISE else ending
        return self.follow_block(node.finalbody, scope) or ending

    @contextlib.contextmanager
    def _handling(self, handlers: list[Handler]) -> Iterator[None]:
        outer = self._handlers
        self._handlers = outer + handlers[::-1]
        try:
            yield
        finally:
            self._handlers = outer


def _exception_names(value: Value) -> set[str]:
    """Return the names that an `except` clause catches. A bare one catches all."""
    if isinstance(value, Items):
        return {name for entry in value.entries.values() for name in _exception_names(entry)}
    if isinstance(value, Library):
        return {value.name.rpartition(".")[2]}
    return {"BaseException"} if literal(value) is None else set()
