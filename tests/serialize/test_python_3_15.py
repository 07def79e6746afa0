"""Python 3.15's lazy imports and sentinels."""

import sys

import pytest

from tests.kernel import PRELUDE, Kernel

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")


@pytest.fixture(params=["spawn", "fork"])
def kernel(request):
    with Kernel(request.param) as kernel:
        kernel.run(f"{PRELUDE}\npool = mp.Pool(1)")
        yield kernel


def test_an_unused_lazy_import_is_made_by_the_worker_that_uses_it(kernel):
    (kernel.folder / "sizes.py").write_text("WIDTH = 3")
    kernel.run("""
        lazy import colorsys
        lazy import xml.dom.minidom
        lazy import xml.sax
        lazy import wsgiref.util as gateway
        lazy import not_installed
        lazy from sizes import WIDTH

        def look(is_optional_used=False):
            modules = colorsys, xml.dom.minidom, xml.sax, gateway
            return not_installed if is_optional_used else (WIDTH, [m.__name__ for m in modules])
    """)
    names = ["colorsys", "xml.dom.minidom", "xml.sax", "wsgiref.util"]
    assert kernel.value("pool.apply(look)") == (3, names)
    assert kernel.value("type(error_of(pool.apply, look, [True])) is ModuleNotFoundError")
    assert not kernel.value("'sizes' in sys.modules")


def test_a_sentinel_is_the_same_one_everywhere(kernel):
    kernel.run("UNSET = sentinel('UNSET', repr='<unset>')\nlater = mp.Pool(1)")
    kernel.run("""
        options = {"size": UNSET, "nameless": sentinel("other")}
        def look(given, default=UNSET):
            return given is default is options["size"], repr(given), repr(options["nameless"]), given
    """)
    for pool in "pool", "later":
        assert kernel.value(f"{pool}.apply(look, [UNSET]) == (True, '<unset>', 'other', UNSET)")
    assert kernel.value("mp.Pool(1).apply(repr, [UNSET])") == "<unset>"
