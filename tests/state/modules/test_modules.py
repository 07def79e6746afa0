"""Modules in workers, in the cases that the generated notebooks do not write."""

import textwrap

import pytest

from tests.kernel import posix_only

INSTALLED = "../site-packages"


def write(kernel, path, text):
    file = (kernel.folder / path).resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(textwrap.dedent(text))
    kernel.run(f"""
        import importlib, sys
        sys.path.append({str((kernel.folder / INSTALLED).resolve())!r})
        importlib.invalidate_caches()
        def in_worker(function):
            with mp.Pool(1) as pool:
                return pool.apply(function)
    """)


def not_sent(kernel):
    findings = kernel.value("__import__('mpnb').status()['findings']")
    return [found["message"] for found in findings if found["code"] == "state_not_sent"]


def test_data_that_an_import_does_not_repeat(kernel):
    write(kernel, "shop.py", """
        import dataclasses, enum, functools, logging, random, sqlite3, threading, typing
        SEED = random.random()
        ROWS = [[random.random()] for _ in range(3)]
        NOISE = [random.random() for _ in range(random.randrange(1, 90))]
        DB, LOCK, LOG = sqlite3.connect(":memory:"), threading.Lock(), logging.getLogger("shop")
        class Size(enum.Enum):
            S = 1
        class Point(typing.NamedTuple):
            x: float
        @dataclasses.dataclass(frozen=True, slots=True)
        class Key:
            n: float
        KEY, TABLE = Key(random.random()), {("a", 1): Point(SEED), Size.S: Size.S}
        @functools.cache
        def draw(seed=random.random()):
            return seed
        def look():
            found = [TABLE[key] for key in TABLE]
            return repr([SEED, ROWS, NOISE, KEY, found, draw(), DB.execute("select 1").fetchall()])
    """)  # fmt: skip
    kernel.run("import shop")
    assert kernel.value("in_worker(shop.look)") == kernel.value("shop.look()")
    assert not_sent(kernel) == []


def test_each_change_to_a_package_that_has_long_been_unchanged_is_seen(kernel):
    write(kernel, f"{INSTALLED}/rates.py", """
        RATE, STEPS = 1, [1]
        def look(scale=1):
            return RATE, STEPS, scale
    """)  # fmt: skip
    kernel.run("import numpy, rates")
    for change in "rates.RATE = 2", "rates.STEPS.append(2)", "rates.look.__defaults__ = (3,)":
        kernel.run(f"for _ in range(4):\n    in_worker(rates.look)\n{change}")
        assert kernel.value("in_worker(rates.look)") == kernel.value("rates.look()")


def test_a_living_pool_keeps_what_its_initializer_set_and_gets_the_rest(any_kernel):
    kernel = any_kernel
    write(kernel, "shop.py", """
        import numpy
        NAME, RATE, CALLS, WEIGHTS = "kernel", 1, 0, (numpy.zeros(2),)
        def begin():
            global NAME
            NAME = "worker"
        def look():
            global CALLS
            CALLS += 1
            return [NAME, RATE, CALLS, WEIGHTS[0].tolist()]
    """)  # fmt: skip
    kernel.run("import csv, shop; pool = mp.Pool(1, shop.begin); first = pool.apply(shop.look)")
    kernel.run("shop.NAME, shop.RATE = 'later', 2; shop.WEIGHTS[0][1] = 3; csv.field_size_limit(9)")
    assert kernel.value("first") == ["worker", 1, 1, [0, 0]]
    assert kernel.value("pool.apply(shop.look)") == ["worker", 2, 2, [0, 3]]
    assert kernel.value("pool.apply(csv.field_size_limit)") == 9


@pytest.mark.parametrize("how", ["%autoreload 2", "%autoreload 2 --full", "reload"])
def test_a_living_pool_runs_reloaded_code(kernel, how):
    text = "class Cart:\n    def total(self): return {0}\ndef price(): return {0}\n{1}"
    write(kernel, "shop.py", text.format(1, "class Gone: ..."))
    if how != "reload" and kernel.finish(kernel.start(f"%load_ext autoreload\n{how}")).error:
        pytest.skip(f"this IPython has no {how}")
    kernel.run("import os, shop; pool = mp.Pool(1); assert pool.apply(shop.price) == 1")
    write(kernel, "shop.py", text.format(22, "def new(): return 3"))
    kernel.run("os.utime('shop.py', (os.path.getmtime('shop.py') + 9,) * 2)")
    kernel.run("importlib.reload(shop)" if how == "reload" else "pass")
    kernel.run("look = lambda: [shop.price(), shop.Cart().total(), shop.new(), shop.Gone.__name__]")
    if how != "reload":  # Only that keeps what the new text lacks.
        kernel.run("look = lambda: [shop.price(), shop.Cart().total(), shop.new(), 'Gone']")
    assert kernel.value("look()") == [22, 22, 3, "Gone"]
    assert kernel.value("[pool.apply(look), in_worker(look)]") == [[22, 22, 3, "Gone"]] * 2
    assert not_sent(kernel) == []


DATABASE = """
    import sqlite3
    NAME, OPENED, CONNECTION = "none", [], None
    def connect(path):
        global CONNECTION
        CONNECTION = sqlite3.connect(path)
        OPENED.append(NAME)
    def look():
        return [NAME, OPENED, CONNECTION is not None]
"""


@pytest.mark.parametrize("folder", [".", INSTALLED])
def test_a_warning_names_the_cell_and_its_fix_works(kernel, folder):
    write(kernel, f"{folder}/store.py", DATABASE)
    kernel.run("import store; store.NAME = 'mine'")
    kernel.run("store.connect(':memory:')")
    number = kernel.value("len(In) - 2")
    assert kernel.value("in_worker(store.look)") == ["none", [], False]
    [warning] = not_sent(kernel)
    assert "store.CONNECTION" in warning and f"cell {number}" in warning
    assert "store.CONNECTION" in kernel.value("repr(__import__('mpnb').why(store.look))")

    kernel.run("store.OPENED.clear()")
    kernel.run("%%spawn_safe --setup\nstore.connect(':memory:')")
    assert kernel.value("in_worker(store.look)") == ["mine", ["mine"], True]
    assert kernel.value("__import__('mpnb').why(store.look).not_sent") == []


@posix_only
def test_a_native_packages_flag_is_not_copied(kernel):
    write(kernel, f"{INSTALLED}/engine/__init__.py", """
        import ctypes
        _library = ctypes.CDLL(None)
        _initialized, _warm, LIMIT = False, False, 1
        def start():
            global _initialized
            _library.getpid()
            _initialized = True
        _device = 0
        def use_device(number):
            global _device
            _library.abs(number)
            _device = number
        def compute():
            global _warm
            _warm = True
            return _library.getpid()
    """)  # fmt: skip
    kernel.run("import engine; engine.compute(); engine.LIMIT = 2")
    kernel.run("look = lambda: [engine._initialized, engine._warm, engine.LIMIT]")
    assert kernel.value("in_worker(look)") == [False, False, 2]
    assert not_sent(kernel) == []
    kernel.run("engine.start()")
    assert kernel.value("in_worker(look)") == [False, False, 2]
    assert not_sent(kernel) == []
    kernel.run("engine.use_device(1)")
    assert kernel.value("in_worker(lambda: [engine._device, engine.LIMIT])") == [0, 2]
    assert ["engine._device" in warning for warning in not_sent(kernel)] == [True]


@posix_only
def test_what_a_native_package_caches_or_documents_is_no_alarm(kernel):
    write(kernel, f"{INSTALLED}/operators.py", """
        import ctypes
        _library = ctypes.CDLL(None)
        class Overload:
            def __reduce__(self): raise TypeError("it is native")
        class Packet:
            def __getattr__(self, name):
                setattr(self, name, Overload())
                return vars(self)[name]
        add = Packet()
        add.__doc__ = "Adds."
        def compute():
            return add.out
    """)  # fmt: skip
    write(kernel, f"{INSTALLED}/extras.py", """
        import operators
        def work(): vars(operators.add)["__doc__"] += " More."
    """)  # fmt: skip
    kernel.run("import operators, extras, os; operators.compute(); extras.work(); os.fspath('out')")
    assert kernel.value("in_worker(lambda: type(operators.compute()).__name__)") == "Overload"
    assert not_sent(kernel) == []


def test_a_librarys_container_is_not_filled_through_its_own_methods(kernel):
    write(kernel, f"{INSTALLED}/shelves.py", """
        class Fixed(list):
            def extend(self, items): raise TypeError("its size is fixed")
            append = extend
        class Doubling(dict):
            def __setitem__(self, key, value): super().__setitem__(key, 2 * value)
        class Members(tuple):
            def __new__(cls, *members): return super().__new__(cls, members)
        POOL = []
    """)  # fmt: skip
    kernel.run("import shelves; shelves.POOL += shelves.Fixed([1]), shelves.Members(2, 3)")
    kernel.run("mine = shelves.Doubling(); mine['a'] = 1")
    assert (
        kernel.value("in_worker(lambda: repr([*shelves.POOL, mine]))") == "[[1], (2, 3), {'a': 2}]"
    )
    assert not_sent(kernel) == []


def test_what_is_learnt_of_one_object_does_not_land_on_a_shared_default(kernel):
    write(kernel, f"{INSTALLED}/numerals/shapes.py", "import numerals\nCORNERS = [numerals.of(2)]")
    write(kernel, f"{INSTALLED}/numerals/__init__.py", """
        import functools
        class Numeral:
            default = {"whole": True}
            def __init__(self, value): self.value, self.facts = value, self.default
            def has(self, fact):
                if fact not in self.facts:
                    if self.facts is self.default:
                        self.facts = dict(self.default)
                    self.facts[fact] = {"even": self.value % 2 == 0, "big": self.value > 9}[fact]
                return self.facts[fact]
        of = functools.cache(Numeral)
    """)  # fmt: skip
    kernel.run("import numerals; numerals.of(2).has('big')")
    kernel.run("import numerals.shapes; numerals.of(2).has('even')")
    assert kernel.value("in_worker(lambda: numerals.of(3).has('even'))") is False
    assert not_sent(kernel) == []


def test_a_constant_that_was_replaced_is_not_looked_up_by_address(kernel):
    write(kernel, f"{INSTALLED}/lazy.py", "RESOLVED, KINDS = (), {int: int}")
    kernel.run("import lazy; lazy.RESOLVED = (lazy,); lazy.KINDS[int] = float")
    assert kernel.value(
        "in_worker(lambda: lazy.RESOLVED == (lazy,) and lazy.KINDS == {int: float})"
    )
    assert not_sent(kernel) == []


def test_a_list_in_another_order_leads_to_the_same_element(kernel):
    write(kernel, f"{INSTALLED}/rules.py", """
        import sys
        class Rule:
            def __init__(self, name): self.name, self.weight = name, 0
        step = 1 if 'ipykernel' in sys.modules else -1  # As a set's order may differ.
        RULES = [Rule("first"), Rule("second")][::step]
        ACTIONS = [
            lambda: "up",
            lambda: "down",
        ][::step]
        CHOSEN = None
    """)  # fmt: skip
    kernel.run("import rules; rules.RULES[0].weight = 5; rules.CHOSEN = rules.ACTIONS[0]")
    kernel.run(
        "look = lambda: [rules.step, rules.CHOSEN(), {r.name: r.weight for r in rules.RULES}]"
    )
    assert kernel.value("in_worker(look)") == [-1, "up", {"first": 5, "second": 0}]


@pytest.mark.parametrize("folder", [INSTALLED, "."])
def test_a_string_is_still_the_constant_that_a_module_compares_it_with(kernel, folder):
    write(kernel, f"{folder}/lexer.py", """
        RULES = {}
        def prepare(): RULES["text"] = "data_token"
        def is_data(): return [RULES["text"]][0] is ["data_token"][0]
    """)  # fmt: skip
    kernel.run("import lexer; lexer.prepare()")
    assert kernel.value("in_worker(lexer.is_data)") is True


def test_first_use_that_a_worker_cannot_repeat_is_no_alarm_but_a_setting_is(kernel):
    write(kernel, f"{INSTALLED}/proxies.py", """
        import sys, types
        LEVEL = 1
        if 'ipykernel' in sys.modules:
            PROXY = types.SimpleNamespace(resolved=None)
        def work():
            vars(globals().get("PROXY", work))["resolved"] = 1
            return LEVEL
    """)  # fmt: skip
    kernel.run("import proxies; proxies.work()")
    assert kernel.value("in_worker(proxies.work)") == 1
    assert not_sent(kernel) == []
    kernel.run("proxies.LEVEL = 2")
    kernel.run("in_worker(proxies.work)")
    assert ["proxies.LEVEL" in warning for warning in not_sent(kernel)] == [True]


def test_a_flag_goes_with_the_import_that_it_stands_for(kernel):
    write(kernel, f"{INSTALLED}/formats/png.py", "import formats\nformats.KNOWN.append(['png'])")
    write(kernel, f"{INSTALLED}/formats/__init__.py", """
        KNOWN, _loaded = [], False
        def known():
            global _loaded
            if not _loaded:
                from formats import png
                _loaded = True
            return KNOWN
    """)  # fmt: skip
    kernel.run("import formats; formats.known()")
    assert kernel.value("in_worker(formats.known)") == [["png"]]
    kernel.run("formats.KNOWN.append(['mine'])")
    assert kernel.value("in_worker(formats.known)") == [["png"], ["mine"]]


def test_a_cached_hash_is_worked_out_again(kernel):
    write(kernel, f"{INSTALLED}/words.py", """
        class Word:
            def __init__(self, text): self.text, self._hash = text, None
            def __eq__(self, other): return self.text == other.text
            def __hash__(self):
                if self._hash is None:
                    self._hash = hash(self.text)
                return self._hash
        THE = Word("the")
    """)  # fmt: skip
    kernel.run("import words; hash(words.THE)")
    assert kernel.value("in_worker(lambda: words.Word('the') in {words.THE})")


def test_looking_runs_none_of_a_librarys_code(kernel):
    write(
        kernel,
        f"{INSTALLED}/heavy.py",
        "__import__('traceback').print_stack(file=open('touched', 'a'))",
    )
    write(kernel, f"{INSTALLED}/wary.py", """
        import importlib.util, sys
        def touch(*_): __import__("traceback").print_stack(file=open("touched", "a"))
        class Proxy:
            __getattribute__ = __eq__ = __bool__ = __len__ = __repr__ = touch
        class Table(dict):
            items = keys = values = __iter__ = __getitem__ = copy = touch
        PROXY, TABLE, RATE = Proxy(), Table(a=[1]), 1
        HELD = [Proxy()]
        spec = importlib.util.find_spec("heavy")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        heavy = sys.modules["heavy"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(heavy)
        __getattr__ = lambda name: touch() if name[0] != "_" else object.__getattribute__(0, name)
    """)  # fmt: skip
    kernel.run("import wary; wary.RATE = 2")
    assert kernel.value("in_worker(lambda: wary.RATE)") == 2
    touched = kernel.folder / "touched"
    assert not touched.exists(), touched.read_text()


def test_a_second_submit_in_a_cell_compares_no_module(kernel):
    kernel.run("pool = mp.Pool(1)")
    kernel.run("""
        from unittest import mock
        from mpnb.state.modules.sender import ModulesSender
        spy = mock.patch.object(ModulesSender, "catch_up", autospec=True, return_value=[])
        with spy as catch_up:
            pool.apply(abs, [1]), pool.apply(abs, [2]), pool.map(abs, range(3))
    """)
    assert kernel.value("catch_up.call_count") == 1


def test_an_import_that_fails_or_warns_shows_no_frame_of_the_watcher(kernel):
    write(kernel, "old.py", "import warnings\nwarnings.warn('old', stacklevel=2)\n1 / 0")
    cell = kernel.fail("import old")
    assert "watcher" not in cell.traceback + cell.output
    assert "import old" in cell.output


def test_an_object_that_cannot_be_looked_at_breaks_no_import_and_no_pool(any_kernel):
    kernel = any_kernel
    write(kernel, "shop.py", """
        class Odd(type):
            def __eq__(cls, other):
                return cls is other
        class Thing(metaclass=Odd): ...
        THING, RATE = Thing(), 1
    """)  # fmt: skip
    kernel.run("import shop\nshop.RATE = 5")
    assert kernel.value("in_worker(lambda: shop.RATE)") == 5


def test_a_module_that_cannot_be_read_is_named_and_stops_no_pool(kernel):
    write(kernel, "shop.py", "RATE = 1")
    kernel.run("""
        from mpnb.state.modules import walk
        stock = walk._register
        walk._register = lambda name, module: 1 / 0 if name == "shop" else stock(name, module)
        import shop
    """)
    assert kernel.value("in_worker(lambda: shop.RATE)") == 1
    assert ["changes to shop" in message for message in not_sent(kernel)] == [True]


def test_an_interrupt_as_an_import_ends_loses_no_later_change(kernel):
    write(kernel, f"{INSTALLED}/shop.py", "RATE = 1")
    kernel.run("""
        import contextlib
        from unittest import mock
        from mpnb.state.modules import baseline
        stock, interrupts = baseline.keep, [KeyboardInterrupt]
        def keep(*arguments):
            stock(*arguments)
            if interrupts:
                raise interrupts.pop()
        with contextlib.suppress(KeyboardInterrupt), mock.patch.object(baseline, "keep", keep):
            import shop
    """)
    kernel.run("import shop\nshop.RATE = 5")
    assert kernel.value("interrupts, in_worker(lambda: shop.RATE)") == ([], 5)


def test_a_new_object_is_not_taken_for_one_that_an_import_freed(kernel):
    write(kernel, f"{INSTALLED}/shop.py", "class Box: ...\nTABLE = {n: Box() for n in range(50)}")
    write(kernel, f"{INSTALLED}/sweeper.py", "import shop\nshop.TABLE.clear()")
    write(kernel, f"{INSTALLED}/later.py", "import shop\nBOXES = [shop.Box() for _ in range(50)]")
    kernel.run("import shop\nimport sweeper\nimport later\nfor box in later.BOXES: box.rate = 5")
    assert kernel.value("in_worker(lambda: [box.rate for box in later.BOXES])") == [5] * 50


def test_an_import_leaves_another_threads_unfinished_import_to_that_thread(kernel):
    sources = {
        "brief": "import __main__ as m\nm.began.set()\nassert m.loaded.wait(60)",
        "registry": "NAMES = []",
        "lengthy": "import __main__ as m, registry\nm.loaded.set()\nm.thread.join()\n"
        "registry.NAMES.append('lengthy')",
    }
    for name, source in sources.items():
        (kernel.folder / f"{name}.py").write_text(source)
    kernel.run("""
        from mpnb.state.modules import baseline
        began, loaded = threading.Event(), threading.Event()
        thread = threading.Thread(target=__import__, args=["brief"])
        thread.start()
        assert began.wait(60)
        import lengthy
    """)
    assert kernel.value("len(baseline.changes_in(baseline.packages['registry']))") == 0


def test_the_notebooks_finalizers_are_neither_compared_nor_sent(kernel):
    kernel.run("""
        import weakref
        from mpnb.state.modules import baseline
        class Thing: ...
        thing = Thing()
        finalizer = weakref.finalize(thing, print, "finalized")
        def callbacks():
            return [entry.func for entry in weakref.finalize._registry.values()]
        with mp.Pool(1) as pool:
            assert not pool.apply(lambda: print in callbacks())
        assert finalizer.alive and not baseline.changes_in(baseline.packages["weakref"]) and not codes()
    """)
