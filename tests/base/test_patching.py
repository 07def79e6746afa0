import importlib.machinery
import importlib.util
import sys
import types

import pytest

from mpnb.base.patching import Patcher


@pytest.fixture
def patcher():
    yield (made := Patcher())
    made.undo()


@pytest.fixture
def library(tmp_path, monkeypatch):
    """The name of a module that can be imported, and has not been."""
    (tmp_path / "a_library.py").write_text("def double(x): return 2 * x")
    monkeypatch.syspath_prepend(tmp_path)
    yield "a_library"
    sys.modules.pop("a_library", None)


def test_each_kind_of_patch_is_listed_and_undone(patcher):
    module, table, items = types.ModuleType("shop"), {"kept": 1}, ["first"]
    module.rate = 1
    patcher.set(module, "rate", 2)
    patcher.set(module, "added", 3)
    patcher.set_item("table", table, "kept", 4)
    patcher.insert("items", lambda: items, 0, "ours")
    assert (module.rate, module.added, table, items) == (2, 3, {"kept": 4}, ["ours", "first"])
    assert patcher.names() == ["shop.rate", "shop.added", "table['kept']", "items"]
    patcher.undo()
    assert (module.rate, table, items) == (1, {"kept": 1}, ["first"])
    assert not hasattr(module, "added") and not patcher.names()


def test_a_later_patch_by_someone_else_stays_and_ours_stops_acting(patcher, library):
    patcher.wrap(library, "double", lambda stock, x: stock(x) + 1)
    module = importlib.import_module(library)
    ours = module.double
    module.double = lambda x: -ours(x)
    assert module.double(5) == -11
    patcher.undo()
    assert module.double(5) == -10


def test_a_temporary_patch_is_listed_while_it_lasts(patcher):
    module = types.ModuleType("shop")
    with pytest.raises(KeyError), patcher.temporary() as some:
        some.set(module, "rate", 2)
        assert patcher.names() == ["shop.rate"]
        raise KeyError
    assert not patcher.names() and not hasattr(module, "rate")


def test_undoing_removes_the_import_hook(patcher, library):
    before = importlib._bootstrap._load_unlocked, importlib.machinery.SourceFileLoader.exec_module
    patcher.wrap(library, "double", lambda stock, x: 0)
    patcher.undo()
    now = importlib._bootstrap._load_unlocked, importlib.machinery.SourceFileLoader.exec_module
    assert now == before
    assert importlib.import_module(library).double(2) == 4


@pytest.mark.parametrize("before", [False, True])
def test_a_hook_that_fails_turns_off_only_itself(patcher, library, capsys, before):
    patcher.when_imported(library, "the first feature", lambda module: 1 / 0, before)
    patcher.wrap(library, "double", lambda stock, x: stock(x) + 1)
    assert importlib.import_module(library).double(2) == 5
    assert "the first feature failed, and is off (ZeroDivisionError" in capsys.readouterr().err


def test_a_patch_asked_for_just_before_a_module_runs_waits_until_it_has(patcher, library):
    def patch(module):
        assert not hasattr(module, "double")
        patcher.wrap(library, "double", lambda stock, x: stock(x) + 1)

    patcher.when_imported(library, "support", patch, before=True)
    assert importlib.import_module(library).double(2) == 5


def test_a_hosts_loader_that_has_only_load_module_is_patched(patcher, library, monkeypatch):
    class Host:
        """As MLflow's is."""

        def find_spec(self, name, path=None, target=None):
            return importlib.machinery.ModuleSpec(name, self) if name == library else None

        def load_module(self, name):
            module = sys.modules[name] = types.ModuleType(name)
            module.double = lambda x: 2 * x
            return module

    patcher.wrap(library, "double", lambda stock, x: stock(x) + 1)
    monkeypatch.setattr(sys, "meta_path", [Host(), *sys.meta_path])
    with pytest.warns(ImportWarning):
        assert importlib.import_module(library).double(2) == 5


def test_a_lazy_loaders_module_is_patched_when_it_runs(patcher, library):
    patcher.wrap(library, "double", lambda stock, x: stock(x) + 1)
    spec = importlib.util.find_spec(library)
    spec.loader = importlib.util.LazyLoader(spec.loader)
    module = sys.modules[library] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert type(module) is not types.ModuleType and module.double(2) == 5


def test_a_missing_name_is_a_warning(patcher, library):
    patcher.wrap(library, "Gone.method", print)
    with pytest.warns(UserWarning, match=r"a_library has no Gone\.method"):
        assert importlib.import_module(library).double(2) == 4
