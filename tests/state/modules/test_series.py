"""Imports that follow one another share a comparison, which must never hide a change."""

import pytest

from tests.state.modules.test_modules import INSTALLED, not_sent, write

COUNTING = """
from mpnb.state.modules import baseline
polls, poll = [], baseline.poll
baseline.poll = lambda package: (polls.append(package.name), poll(package))[1]
"""


@pytest.fixture
def libraries(kernel):
    """`first` and `second` each add themselves to a list and a dict in `core`."""
    write(kernel, f"{INSTALLED}/core.py", "LEVEL, PLUGINS, OPTIONS = 0, [], {}")
    for name in "first", "second":
        adds = "core.PLUGINS.append(__name__)\ncore.OPTIONS[__name__] = {'size': 1}"
        write(kernel, f"{INSTALLED}/{name}/__init__.py", f"import core\n{adds}\nNAME = __name__")
        write(kernel, f"{INSTALLED}/{name}/part.py", "")
    kernel.run("import core")
    return kernel


@pytest.mark.parametrize(
    "cell",
    [
        "import first, second",
        "import first.part as part\n\n# A comment.\nimport colorsys\nimport second  # Another.",
        "from first import (\n    NAME,\n    part,\n)\nimport os\nfrom second import part",
    ],
)
def test_a_series_is_compared_twice_and_its_effects_are_not_sent(libraries, cell):
    libraries.run(COUNTING)
    libraries.run(cell)
    assert libraries.value("polls.count('core')") == 2
    libraries.run("core.OPTIONS['first']['size'] = 2")
    options = {"first": {"size": 2}, "second": {"size": 1}}
    got = libraries.value("in_worker(lambda: (core.PLUGINS, core.OPTIONS))")
    assert got == (["first", "second"], options) and not not_sent(libraries)


@pytest.mark.parametrize(
    "cell",
    [
        "import first\ncore.LEVEL = 1\nimport second",
        "import first; core.LEVEL = 1\nimport second",
        "import first\nimport os; core.LEVEL = 1; import second",
        "import first\nimport os\ncore.LEVEL = 1\nimport second",
        "import first\nimportant = setattr(core, 'LEVEL', 1)\nimport second",
        "for name in 'ab':\n    import first\n    core.LEVEL = 1\nimport second",
        "import first\nfrom hooked import anything\nimport second",
        "from first import NAME\nimport lazy\nimport second",
        "import first\nfrom first import __dict__ as _\ncore.LEVEL = 1\nimport second",
        "import first\nimport own\nimport second",
    ],
)
def test_a_change_between_two_imports_follows(libraries, cell):
    write(libraries, "own.py", "import core\ncore.LEVEL = 1")
    write(libraries, f"{INSTALLED}/hooked.py", """
        import core
        def __getattr__(name):
            if name != "anything":
                raise AttributeError(name)
            core.LEVEL = 1
    """)  # fmt: skip
    write(libraries, f"{INSTALLED}/lazy.py", """
        import core, sys, types
        class Module(types.ModuleType):
            def __getattribute__(self, name):
                if sys._getframe(1).f_globals["__name__"] == "__main__" and core.PLUGINS:
                    core.LEVEL = 1
                return super().__getattribute__(name)
        sys.modules[__name__].__class__ = Module
    """)  # fmt: skip
    libraries.run("import hooked, lazy as _")
    libraries.run(cell)
    got = libraries.value("core.LEVEL, in_worker(lambda: (core.LEVEL, core.PLUGINS))")
    assert got == (1, (1, ["first", "second"]))


@pytest.mark.parametrize(
    "rest", ["import missing", "from first import missing", "import broken", "import interrupted"]
)
def test_a_series_that_fails_hides_no_later_change(libraries, rest):
    write(libraries, f"{INSTALLED}/broken.py", "1 / 0")
    write(libraries, f"{INSTALLED}/interrupted.py", "raise KeyboardInterrupt")
    libraries.fail(f"import first\n{rest}")
    libraries.run("core.LEVEL = 1\nimport second")
    got = libraries.value("in_worker(lambda: (core.LEVEL, core.PLUGINS))")
    assert got == (1, ["first", "second"]) and not not_sent(libraries)


def test_a_change_follows_though_another_thread_took_the_next_import(libraries):
    libraries.run("""
        from mpnb.state.modules import import_hook
        def overtake():
            sys.modules.setdefault("overtaken", os)  # As if another thread had imported it.
        import_hook.after_baseline.append(overtake)
    """)
    libraries.run("import first\nimport overtaken\ncore.LEVEL = 1\nimport second")
    libraries.run("import_hook.after_baseline.clear()\ndel sys.modules['overtaken']")
    assert libraries.value("in_worker(lambda: core.LEVEL)") == 1


@pytest.mark.parametrize("is_needed", [False, True])
def test_a_library_that_writes_files_is_imported_only_for_its_own_effect(libraries, is_needed):
    text = "import core\nopen('log', 'a').write('x')\ncore.OPTIONS['writer'] = {'size': 1}"
    write(libraries, f"{INSTALLED}/writer.py", text)
    libraries.run("import first\nimport writer\nimport second")
    name = "writer" if is_needed else "first"
    libraries.run(f"core.OPTIONS[{name!r}]['size'] = 2")
    assert libraries.value(f"in_worker(lambda: core.OPTIONS[{name!r}])") == {"size": 2}
    assert (libraries.folder / "log").read_text() == "x" * (1 + is_needed)
