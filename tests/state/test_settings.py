"""The table of settings: what C code keeps, and no comparison of modules could see."""

import sys

import pytest

from tests.kernel import PRELUDE, Kernel, needs_torch
from tests.settings_rows import Row, assert_follows, compare

STANDARD = {
    "recursion limit": Row("sys", "sys.setrecursionlimit(4321)", "sys.getrecursionlimit()"),
    "integer digits": Row("sys", "sys.set_int_max_str_digits(0)", "len(str(10**5000))"),
    "switch interval": Row("sys", "sys.setswitchinterval(0.002)", "sys.getswitchinterval()"),
    "bytecode": Row("sys", "sys.dont_write_bytecode ^= True", "sys.dont_write_bytecode"),
    "collector": Row("gc", "gc.disable(); gc.set_threshold(5000)", "gc.isenabled(), gc.get_threshold()"),
    "stack size": Row("threading", "threading.stack_size(1 << 24)", "(n := threading.stack_size(), threading.stack_size(n))"),
    "signal handler": Row("signal", "signal.signal(signal.SIGABRT, lambda *_: 'mine')", "signal.getsignal(signal.SIGABRT)()"),
    "locale": Row("locale", "locale.setlocale(locale.LC_CTYPE, 'C' if locale.setlocale(locale.LC_CTYPE) != 'C' else '')", "locale.setlocale(locale.LC_CTYPE)"),
    "socket timeout": Row("socket", "socket.setdefaulttimeout(900)", "socket.getdefaulttimeout()"),
    "decimal context": Row("decimal", "decimal.getcontext().prec = 9", "decimal.Decimal(1) / 3"),
    "decimal trap": Row("decimal", "decimal.getcontext().traps[decimal.DivisionByZero] = False", "decimal.Decimal(1) / 0"),
    "decimal default": Row("decimal", "decimal.DefaultContext.rounding = decimal.ROUND_UP", "decimal.Context().rounding"),
    "CSV field limit": Row("csv", "csv.field_size_limit(10**7)", "csv.field_size_limit()"),
    "CSV dialect": Row("csv", "csv.register_dialect('pipes', delimiter='|')", "list(csv.reader(['a|b'], 'pipes'))"),
    "CSV dialect removed": Row("csv", "csv.unregister_dialect('unix')", "'unix' in csv.list_dialects()"),
    "SQLite adapter": Row("sqlite3", "sqlite3.register_adapter(range, len)", "sqlite3.connect(':memory:').execute('select ?', [range(3)]).fetchone()"),
    "SQLite converter": Row("sqlite3", "sqlite3.register_converter('twice', lambda b: 2 * b)", "sqlite3.connect(':memory:', detect_types=2).execute('select 1 as \"x [twice]\"').fetchone()"),
    "codec error handler": Row("codecs", "codecs.register_error('dash', lambda error: ('-', error.end))", "'é'.encode('ascii', 'dash')"),
    "codec error handler replaced": Row("codecs", "codecs.register_error('namereplace', codecs.ignore_errors)", "codecs.lookup_error('namereplace').__name__"),
    "codec": Row("codecs", "codecs.register(lambda name: codecs.lookup('utf-16-be') if name == 'mine' else None)", "'a'.encode('mine')"),
    "reducer": Row("copyreg, copy", "copyreg.pickle(type({}.keys()), lambda keys: (list, (list(keys),)))", "copy.copy({1: 2}.keys())"),
    "virtual subclass": Row("numbers, decimal", "numbers.Real.register(decimal.Decimal)", "isinstance(decimal.Decimal(1), numbers.Real)"),
    "notebook's virtual subclass": Row("numbers\nclass Money: pass", "numbers.Number.register(Money)", "isinstance(Money(), numbers.Number)"),
    "logger level": Row("logging", "logging.getLogger('study').setLevel('ERROR')", "logging.getLogger('study.part').getEffectiveLevel()"),
    "level name": Row("logging", "logging.addLevelName(5, 'TRACE')", "logging.getLevelName(5)"),
    "logger class": Row("logging", "logging.setLoggerClass(type('Mine', (logging.Logger,), {}))", "logging.getLoggerClass().__name__"),
    "record factory": Row("logging", "logging.setLogRecordFactory(type('Record', (logging.LogRecord,), {'run': 7}))", "logging.makeLogRecord({}).run"),
    "logging disabled": Row("logging", "logging.disable(logging.INFO)", "logging.root.manager.disable"),
    "warning filter": Row("warnings", "warnings.filterwarnings('error', 'mine')", "warnings.warn('mine')"),
    "memory tracing": Row("tracemalloc", "tracemalloc.start(2)", "tracemalloc.is_tracing(), tracemalloc.get_traceback_limit()"),
}  # fmt: skip
if sys.platform != "win32":
    STANDARD |= {
        "time zone": Row("os, time", "os.environ['TZ'] = 'XYZ-3'; time.tzset()", "time.localtime(0).tm_hour, time.tzname"),
        "umask": Row("os", "os.umask(0o027)", "(mask := os.umask(0), os.umask(mask))"),
        "resource limit": Row("resource", "resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 40, -1))", "resource.getrlimit(resource.RLIMIT_FSIZE)"),
    }  # fmt: skip

NUMERIC = {
    "NumPy errors": Row("numpy as np", "np.seterr(divide='raise')", "np.ones(1) / 0"),
    "NumPy callback": Row("numpy as np", "np.seterrcall(lambda *_: 'mine')", "np.geterrcall()()"),
    "NumPy printing": Row("numpy as np", "np.set_printoptions(precision=2, formatter={'int': hex})", "str(np.array([1 / 3])), str(np.array([17]))"),
    "masked printing": Row("numpy.ma", "numpy.ma.masked_print_option.set_display('?')", "str(numpy.ma.masked)"),
    "SciPy errors": Row("scipy.special", "scipy.special.seterr(singular='raise')", "scipy.special.gammaln(0)"),
    "scikit-learn": Row("sklearn", "sklearn.set_config(assume_finite=True)", "sklearn.get_config()"),
    "pandas option": Row("pandas as pd", "pd.options.display.max_rows = 7", "pd.get_option('display.max_rows')"),
    "pandas function": Row("pandas as pd", "pd.set_option('display.float_format', lambda x: f'{x:.1f}!')", "str(pd.Series([1.25]))"),
    "style": Row("matplotlib.style", "matplotlib.style.use('ggplot')", "matplotlib.rcParams['axes.prop_cycle']"),
    "backend": Row("matplotlib", "matplotlib.use('svg')", "dict.get(matplotlib.rcParams, 'backend')"),
    "colormap": Row("matplotlib.colors", "matplotlib.colormaps.register(matplotlib.colors.ListedColormap(['red'], name='mine'))", "matplotlib.colormaps['mine'].colors"),
    "HDF5 order": Row("h5py", "h5py.get_config().track_order = True", "h5py.get_config().track_order"),
    "default dtype": Row("torch", "torch.set_default_dtype(torch.float64)", "torch.ones(1).dtype"),
    "gradients": Row("torch", "torch.set_grad_enabled(False)", "torch.is_grad_enabled()"),
    "anomalies": Row("torch", "torch.autograd.set_detect_anomaly(True)", "torch.is_anomaly_enabled()"),
    "cuDNN": Row("torch", "torch.backends.cudnn.benchmark = True", "torch.backends.cudnn.benchmark"),
    "oneDNN": Row("torch", "torch.backends.mkldnn.enabled = False", "torch.backends.mkldnn.enabled"),
    "attention": Row("torch", "torch.backends.cuda.enable_flash_sdp(False)", "torch.backends.cuda.flash_sdp_enabled()"),
    "precision": Row("torch", "torch.set_float32_matmul_precision('high')", "torch.get_float32_matmul_precision()"),
    "autocast": Row("torch", "torch.autocast('cpu').__enter__()", "(torch.ones(1, 1).float() @ torch.ones(1, 1).float()).dtype"),
    "threads": Row("torch", "torch.set_num_threads(torch.get_num_threads() + 1)", "torch.get_num_threads()"),
    "tensor printing": Row("torch", "torch.set_printoptions(precision=2)", "str(torch.tensor(1 / 3))"),
}  # fmt: skip


@pytest.fixture(scope="module")
def standard():
    with Kernel() as kernel:
        return compare(kernel, STANDARD)


@pytest.fixture(scope="module")
def numeric_kernel():
    with Kernel() as kernel:
        kernel.run(PRELUDE)
        yield kernel


@pytest.fixture(scope="module")
def numeric(numeric_kernel):
    return compare(numeric_kernel, NUMERIC)


@pytest.mark.parametrize("name", STANDARD)
def test_a_setting_of_the_standard_library_follows(standard, name):
    assert_follows(standard, name)


@pytest.mark.parametrize("name", NUMERIC)
def test_a_setting_of_a_numeric_library_follows(numeric, name):
    assert_follows(numeric, name)


def test_reading_imports_nothing_changes_nothing_and_is_stable(numeric, numeric_kernel):
    numeric_kernel.run("""
        from mpnb.serialize import pickler
        from mpnb.state import settings
        lazy = __import__("importlib.util").util
        Path("numba.py").write_text("raise SystemExit('imported')")
        spec = lazy.spec_from_file_location("numba", "numba.py")
        spec.loader = lazy.LazyLoader(spec.loader)
        sys.modules["numba"] = lazy.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["numba"])
        modules = set(sys.modules)
        first, second = (pickler.Probe(settings.read(), "").pack() for _ in range(2))
        assert first == second and modules == set(sys.modules)
        del sys.modules["numba"]
    """)
    unread = "[n for n, s in settings.SETTINGS.items() if s.module in sys.modules and n not in settings.read()]"
    assert sys.platform == "win32" or numeric_kernel.value(unread) == []


def test_a_worker_imports_nothing_for_the_sake_of_a_setting(kernel):
    heavy = "IPython", "sqlite3", "zmq"
    assert kernel.value(f"mp.Pool(1).apply(lambda: [n for n in {heavy} if n in sys.modules])") == []


def test_a_setting_that_an_import_made_and_the_notebook_undid(kernel):
    (kernel.folder / "deep.py").write_text("import sys\nsys.setrecursionlimit(9999)")
    kernel.run("import multiprocessing")
    kernel.wait_until_warm()
    kernel.run("import deep\nsys.setrecursionlimit(1000)")
    assert kernel.value("mp.Pool(1).apply(sys.getrecursionlimit)") == 1000


def test_later_values_change_only_what_the_notebook_changed(any_kernel):
    any_kernel.run("""
        import csv, decimal
        from mpnb.state import settings
        def prepare():
            if mp.get_start_method() == "fork":
                settings.note_inherited()
            sys.setrecursionlimit(2222)
            decimal.getcontext().prec = 5
        def look():
            context = decimal.getcontext()
            return sys.getrecursionlimit(), context.prec, context.rounding, "pipes" in csv.list_dialects()
        csv.register_dialect("pipes", delimiter="|")
        pool = mp.Pool(1, prepare)
        assert pool.apply(look) == (2222, 5, "ROUND_HALF_EVEN", True)
        decimal.getcontext().rounding = "ROUND_UP"
        csv.unregister_dialect("pipes")
        pool.apply(settings.apply, [settings.read()])
        assert pool.apply(look) == (2222, 5, "ROUND_UP", False)
    """)


def test_a_getter_that_fails_is_reported_once(kernel):
    cell = kernel.run("""
        import csv
        from mpnb.state import settings
        settings.SETTINGS["odd option"] = settings.Setting("csv", lambda _: 1 / 0, print)
        assert mp.Pool(1).apply(abs, [-1]) == mp.Pool(1).apply(abs, [-1]) == 1
    """)
    assert cell.output.count("state_not_sent: The odd option of `csv` cannot be read") == 1


@needs_torch
def test_a_name_that_torch_lacks_costs_only_its_own_setting(kernel):
    kernel.run("""
        import torch
        del torch._C._get_mkldnn_enabled, torch._C._get_flash_sdp_enabled
        torch.set_default_dtype(torch.float64)
        torch.backends.cudnn.benchmark = True
        torch.backends.cuda.enable_math_sdp(False)
        backends = torch.backends
        look = lambda: (torch.ones(1).dtype, backends.cudnn.benchmark, backends.cuda.math_sdp_enabled())
        assert mp.Pool(1).apply(look) == (torch.float64, True, False)
    """)
