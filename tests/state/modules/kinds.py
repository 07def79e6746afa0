"""Kinds of state that a module can hold, for the notebooks that `notebooks.py` writes.

`M` stands for the module and `V` for a small number, which is 0 in a fresh import. A definition
binds only the names in `NAMES`, so that a script's can be told from another script's.
"""

import re
from dataclasses import dataclass

NAMES = ("x", "y", "Box", "make", "change", "undo", "observe")


@dataclass(frozen=True)
class Kind:
    definition: str
    change: str
    observe: str = "M.x"
    undo: str = ""  # Where it is not `change` with 0 for `V`.
    per_thread: bool = False
    module: str = ""  # For the standard library.

    @property
    def rebinds(self):
        """Whether it changes the module's own namespace, which no other name for a value can."""
        return bool(re.search(r"(^|; )M\.\w+ \+?= |del M\.\w+$", self.change))


BOX = "class Box:\n    def __init__(self, rate=0):\n        self.rate = rate\n"
INSTANCE = BOX + "x = Box()"
DATACLASS = "import dataclasses\n@dataclasses.dataclass({})\nclass Box:\n    rate: int = 0\n"
NUMPY = "import numpy\n"
COLLECTIONS = "import collections\n"
FUNCTION = "def x():\n    return 0\ny = x"
METHOD = "class Box:\n    def get(self):\n        return 0\nx = Box()\ny = Box.get"
CLOSURE = """
def make():
    rate = 0
    def put(value):
        nonlocal rate
        rate = value
    return put, lambda: rate
x, y = make()
"""
PROPERTY = """
class Box:
    _rate = 0
    @property
    def level(self):
        return self._rate
    @level.setter
    def level(self, value):
        self._rate = value
    @level.deleter
    def level(self):
        del self._rate
x = Box()
"""

KINDS = {
    "variable": Kind("x = 0", "M.x = V"),
    "string": Kind("x = 'v0'", "M.x = 'v' + str(V)"),
    "None to an object": Kind(
        BOX + "x = None", "M.x = M.Box(V)", "M.x and M.x.rate", undo="M.x = None"
    ),
    "new variable": Kind("", "M.x = V", undo="del M.x"),
    "deleted variable": Kind("x = 0", "del M.x", undo="M.x = 0"),
    "1 to True": Kind("x = 1", "M.x = True", undo="M.x = 1"),
    "1 to 1.0 in a dict": Kind("x = {'rate': 1}", "M.x['rate'] = 1.0", undo="M.x['rate'] = 1"),
    "0.0 to -0.0 in a list": Kind("x = [0.0]", "M.x[0] = -0.0", undo="M.x[0] = 0.0"),
    "dict": Kind("x = {'rate': 0, 'unit': 'kg'}", "M.x['rate'] = V"),
    "large dict": Kind("x = dict.fromkeys(range(20_000), 0)", "M.x[12_345] = V", "M.x[12_345]"),
    "new key": Kind("x = {}", "M.x['rate'] = V", undo="del M.x['rate']"),
    "deleted key": Kind("x = {'a': 1, 'b': 2}", "del M.x['b']", undo="M.x['b'] = 2"),
    "order of keys": Kind(
        "x = {'a': 1, 'b': 2}", "M.x.update(a=M.x.pop('a'))", undo="M.x.update(b=M.x.pop('b'))"
    ),
    "list": Kind("x = [0]", "M.x.append(V)", undo="M.x.pop()"),
    "nested list": Kind("x = [[1, 2], [3, [0]]]", "M.x[1][1][0] = V"),
    "list in a tuple": Kind("x = ('a', [0])", "M.x[1][0] = V"),
    "set": Kind("x = {0}", "M.x.add(V)", "sorted(M.x)", undo="M.x.intersection_update({0})"),
    "deque": Kind(
        COLLECTIONS + "x = collections.deque([0], maxlen=1)", "M.x.append(V)", "M.x, M.x.maxlen"
    ),
    "OrderedDict": Kind(
        COLLECTIONS + "x = collections.OrderedDict(a=1, b=2)",
        "M.x.move_to_end('a')",
        undo="M.x.move_to_end('b')",
    ),
    "defaultdict": Kind(
        COLLECTIONS + "x = collections.defaultdict(list)", "M.x['a'].append(V)", undo="M.x.clear()"
    ),
    "Counter": Kind(COLLECTIONS + "x = collections.Counter(a=0)", "M.x['a'] = V"),
    "bytearray": Kind("x = bytearray(4)", "M.x[2] = V"),
    "array.array": Kind("import array\nx = array.array('d', [0, 0])", "M.x[1] = V"),
    "NumPy array": Kind(NUMPY + "x = numpy.zeros(4)", "M.x[2] = V", "M.x.tolist()"),
    "large NumPy array": Kind(
        NUMPY + "x = numpy.zeros(300_000)", "M.x[123_457] = V", "float(M.x.sum())"
    ),
    "NumPy view": Kind(NUMPY + "x = numpy.zeros(4)\ny = x[::2]", "M.x[2] = V", "M.y.tolist()"),
    "attribute": Kind(INSTANCE, "M.x.rate = V", "M.x.rate"),
    "new attribute": Kind(INSTANCE, "M.x.unit = V", "vars(M.x)", undo="del M.x.unit"),
    "deleted attribute": Kind(INSTANCE, "del M.x.rate", "vars(M.x)", undo="M.x.rate = 0"),
    "property": Kind(PROPERTY, "M.x.level = V", "M.x.level"),
    "namespace": Kind("import types\nx = types.SimpleNamespace(rate=0)", "M.x.rate = V"),
    "dataclass": Kind(DATACLASS.format("") + "x = Box()", "M.x.rate = V", "M.x.rate"),
    "frozen dataclass": Kind(
        DATACLASS.format("frozen=True") + "x = Box()",
        "object.__setattr__(M.x, 'rate', V)",
        "M.x.rate",
    ),
    "slot": Kind(
        "class Box:\n    __slots__ = ('rate',)\nx = Box()\nx.rate = 0", "M.x.rate = V", "M.x.rate"
    ),
    "class attribute": Kind("class Box:\n    rate = 0", "M.Box.rate = V", "M.Box().rate"),
    "dict in a class": Kind(
        "class Box:\n    known = {'a': 0}", "M.Box.known['a'] = V", "M.Box.known"
    ),
    "enum member": Kind(
        "import enum\nclass Box(enum.Enum):\n    A = 1\n    B = 2\nx = Box.A",
        "M.x = M.Box.B",
        "M.x is M.Box.B",
        undo="M.x = M.Box.A",
    ),
    "closure cell": Kind(CLOSURE, "M.x(V)", "M.y()"),
    "function attribute": Kind(FUNCTION + "\nx.rate = 0", "M.x.rate = V", "M.x.rate"),
    "mutable default": Kind(
        "def x(*new, seen=[0]):\n    seen[:] = new or seen\n    return seen", "M.x(V)", "M.x()"
    ),
    "replaced defaults": Kind(
        "def x(rate=0):\n    return rate", "M.x.__defaults__ = (V,)", "M.x()"
    ),
    "partial": Kind(
        "import functools\nx = functools.partial(dict, rate=0)", "M.x.keywords['rate'] = V", "M.x()"
    ),
    "replaced function": Kind(FUNCTION, "M.x = lambda: V", "M.x()", undo="M.x = M.y"),
    "replaced method": Kind(METHOD, "M.Box.get = lambda self: V", "M.x.get()", "M.Box.get = M.y"),
    "method of one object": Kind(METHOD, "M.x.get = lambda: V", "M.x.get()", undo="del M.x.get"),
    "registered function": Kind(
        "x = {}", "M.x['f'] = lambda: V", "[f() for f in M.x.values()]", undo="M.x.clear()"
    ),
    "threading.local": Kind(
        "import threading\nx = threading.local()\nx.rate = 0",
        "M.x.rate = V",
        "M.x.rate",
        per_thread=True,
    ),
    "ContextVar": Kind(
        "import contextvars\nx = contextvars.ContextVar('rate', default=0)",
        "M.x.set(V)",
        "M.x.get()",
        per_thread=True,
    ),
    "deep nesting": Kind(
        BOX + "x = {'a': [Box({'b': ([Box({'c': [Box()]})],)})]}",
        "M.x['a'][0].rate['b'][0][0].rate['c'][0].rate = V",
        "M.x['a'][0].rate['b'][0][0].rate['c'][0].rate",
    ),
    "cycle": Kind(INSTANCE + "\nx.me = x", "M.x.rate = V", "M.x.me.rate, M.x.me is M.x"),
    "object with a lock": Kind(
        f"import threading\n{INSTANCE}\nx.lock = threading.Lock()", "M.x.rate = V", "M.x.rate"
    ),
    "two aliases": Kind("x = [0]\ny = {'a': x}", "M.x[0] = V", "M.y, M.y['a'] is M.x"),
    "aliases joined": Kind("x = [0]\ny = [0]", "M.x = M.y", "M.x is M.y", undo="M.x = [0]"),
    "aliases parted": Kind("x = y = [0]", "M.x = [0]", "M.x is M.y", undo="M.x = M.y"),
}


def _standard(module, change, observe, undo):
    return Kind("", change, observe, undo, module=module)


# One row for each module, so that a warning that names the module belongs to one case.
STANDARD_KINDS = {
    "variable": _standard(
        "colorsys", "M.ONE_THIRD = V / 30", "M.hls_to_rgb(0.25, 0.5, 1)", "M.ONE_THIRD = 1 / 3"
    ),
    "private variable": _standard(
        "imaplib", "M._MAXLINE = V", "M._MAXLINE", "M._MAXLINE = 1_000_000"
    ),
    "new variable": _standard("getopt", "M.extra = V", "M.extra", "del M.extra"),
    "setter": _standard("calendar", "M.setfirstweekday(V)", "M.firstweekday()", ""),
    "new key": _standard(
        "html.entities",
        "M.name2codepoint['mine'] = V",
        "M.name2codepoint.get('mine')",
        "del M.name2codepoint['mine']",
    ),
    "deleted key": _standard(
        "token",
        "del M.EXACT_TOKEN_TYPES['~']",
        "'~' in M.EXACT_TOKEN_TYPES",
        "M.EXACT_TOKEN_TYPES['~'] = M.TILDE",
    ),
    "list": _standard(
        "filecmp",
        "M.DEFAULT_IGNORES.append(str(V))",
        "M.DEFAULT_IGNORES",
        "M.DEFAULT_IGNORES.pop()",
    ),
    "attribute": _standard(
        "reprlib", "M.aRepr.maxdeque = V", "M.aRepr.maxdeque", "M.aRepr.maxdeque = 6"
    ),
    "class attribute": _standard(
        "ftplib", "M.FTP.maxline = V", "M.FTP.maxline", "M.FTP.maxline = 8192"
    ),
    "dict in a class": _standard(
        "configparser",
        "M.RawConfigParser.BOOLEAN_STATES['ja'] = V",
        "M.ConfigParser.BOOLEAN_STATES.get('ja')",
        "del M.RawConfigParser.BOOLEAN_STATES['ja']",
    ),
    "new method": _standard(
        "fractions",
        "M.Fraction.mine = lambda self: V",
        "M.Fraction(1).mine()",
        "del M.Fraction.mine",
    ),
    "replaced defaults": _standard(
        "difflib",
        "M.get_close_matches.__defaults__ = (V, 0.0)",
        "M.get_close_matches('a', 'abcdefg')",
        "M.get_close_matches.__defaults__ = (3, 0.6)",
    ),
}
