"""Models what built-ins and common library calls do with the values that pass through them."""

import builtins
import re

from mpnb.cli.check.expressions import Guard, fold, keywords_in
from mpnb.cli.check.findings import Place
from mpnb.cli.check.statements import Statements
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
    Value,
    literal,
    one_of,
)

STRING_METHODS = {"startswith", "endswith", "lower", "upper", "casefold", "strip"}
SELF_RETURNING_METHODS = {"to", "cpu", "cuda", "eval", "share_memory"}
# These look at their arguments without calling them or iterating over them.
ONLY_LOOKING = re.compile(
    r"print|repr|type|id|isinstance|callable|help|dir|vars|display|torch\.save"
    r"|(inspect|functools|mpnb|IPython|pickle|copy)\..*"
)
# The objects that these make keep their arguments, which are therefore pickled with them.
HOLDERS = (
    *("torch.utils.data.", "torchvision.", "torch.nn.Sequential", "collections.defaultdict"),
    *("sklearn.pipeline.", "sklearn.preprocessing.FunctionTransformer"),
)
NAMESPACES = {"types.SimpleNamespace", "argparse.Namespace"}


class LibraryCalls(Statements):
    """The layer of the interpreter that keeps track of values across library calls."""

    def call_library(self, function: Library, arguments: Arguments, place: Place) -> Value:
        name, owner, method = function.name, function.owner, function.name.rpartition(".")[2]
        if isinstance(owner, Items):
            return self._collection_method(owner, method, arguments)
        if isinstance(owner, Constant) and method in STRING_METHODS:
            return fold(getattr(str, method), [owner, *arguments.positional])
        if isinstance(owner, Instance | CallResult) and method in SELF_RETURNING_METHODS:
            return owner
        if (result := self._modelled_result(name, arguments, place)) is not None:
            return result

        made = self.result_of(function, arguments, place)
        if name in NAMESPACES:
            made.attributes |= arguments.keywords
        elif name.startswith(HOLDERS) and owner is None:
            made.holds = arguments.values()
        elif not ONLY_LOOKING.fullmatch(name):
            for argument in arguments.values():
                self._used_by_library(argument, place)
        if name == "torch.utils.data.random_split":
            return Items.of([made], exact=False)
        # Chains such as `a.b().c().d()` would make the name grow without telling any more.
        return UNKNOWN if name.startswith("?") or len(name) > 100 else made

    def result_of(self, function: Library, arguments: Arguments, place: Place) -> CallResult:
        return CallResult(function.name, place, arguments, function.owner, made_by=self.made_by)

    def _used_by_library(self, value: Value, place: Place) -> None:
        """Assume that a library iterates over its argument, and may call it."""
        self.on_iteration(value)
        with self.guarded_by(Guard.DATA):
            if isinstance(value, Function | Bound):
                self.call(value, Arguments(complete=False), place)
            elif isinstance(value, Instance) and value.of.find("train_dataloader"):  # Lightning.
                for hook in filter(value.of.find, ("setup", "train_dataloader")):
                    method = self.attribute(value, hook, place)
                    self.on_iteration(self.call(method, Arguments(complete=False), place))

    def _modelled_result(self, name: str, arguments: Arguments, place: Place) -> Value | None:
        """Return the result of a function that is modelled here, or None."""
        first, given = arguments.get(0), arguments.positional
        match name:
            case "min" | "max" | "int" | "bool" | "str" | "abs" | "round" | "len":
                return fold(getattr(builtins, name), given)
            case "range":
                span = literal(fold(lambda *bounds: range(*bounds), given))
                if isinstance(span, range):  # Its ends stand for all of it.
                    ends = dict.fromkeys([*span[:1], *span[-1:]])
                    return Items.of(map(Constant, ends), exact=not span[2:])
                return UNKNOWN
            case "list" | "tuple" | "set" | "sorted" | "reversed" | "iter":
                items = self.elements(first) if given else Items({})
                return Items.of(items.entries.values(), items.exact and name in ("list", "tuple"))
            case "next":
                return self.element(first)
            case "enumerate":
                return Items.of([Items.of([UNKNOWN, self.element(first)])], exact=False)
            case "zip" | "itertools.product":
                row = Items.of(map(self.element, given), arguments.complete)
                return Items.of([row], exact=False)
            case "itertools.repeat":
                return Items.of([first], exact=False)
            case "map":
                rest = Arguments([self.element(each) for each in given[1:]])
                return Items.of([self.call(first, rest, place)], exact=False)
            case "dict":
                entries = keywords_in(first) | arguments.keywords
                return Items(dict(entries), arguments.complete and not given, is_dict=True)
            case "getattr" if isinstance(attribute := literal(arguments.get(1)), str):
                return self.attribute(first, attribute, place)
            case "functools.partial":
                return Bound(first, Arguments(given[1:], arguments.keywords, arguments.complete))
            case "collections.namedtuple" if isinstance(label := literal(first), str):
                return Class(label, place)
            case "os.cpu_count" | "os.process_cpu_count" | "multiprocessing.cpu_count":
                return Constant(8)  # Any number that leaves several after `- 1` or `// 2`.
        if name.startswith("tqdm.") and name.endswith(".tqdm") and given:
            return self.elements(first)
        return None

    def _collection_method(self, items: Items, method: str, arguments: Arguments) -> Value:
        """Follow a call of a method of a list, a set or a dict."""
        first, entries = arguments.get(0), items.entries
        match method:
            case "append" | "add" | "insert":
                items.add(arguments.get(1 if method == "insert" else 0))
            case "extend":
                items.add(self.element(first))
            case "values":
                return Items.of(entries.values(), items.exact)
            case "items":
                keys = [Constant(key) if isinstance(key, str) else UNKNOWN for key in entries]
                pairs = zip(keys, entries.values(), strict=True)
                return Items.of(map(Items.of, pairs), items.exact)
            case "get" if (key := literal(first)) is not UNKNOWN:
                return entries.get(key, arguments.get(1) if items.exact else UNKNOWN)
            case "get":
                return MACHINE if first is MACHINE else one_of([*entries.values(), UNKNOWN])
            case "copy":
                return Items(dict(entries), items.exact, items.is_dict)
            case "keys" | "index" | "count":
                return UNKNOWN
            case _:  # It may have removed or replaced anything.
                entries.clear()
                items.exact = False
                return UNKNOWN
        return NONE
