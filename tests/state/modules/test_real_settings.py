"""A setting that people make in notebooks reaches a worker, or a warning names its library."""

import importlib.util

import pytest

from tests.state.modules.support import StateKernel, mentions

# Each row is its imports, the setting, and an expression that the setting changes. A warning may
# name any package that the row imports.
SETTINGS = {
    "truncated images": ("PIL.ImageFile", "PIL.ImageFile.LOAD_TRUNCATED_IMAGES = True", "PIL.ImageFile.LOAD_TRUNCATED_IMAGES"),
    "image size limit": ("PIL.Image", "PIL.Image.MAX_IMAGE_PIXELS = None", "PIL.Image.MAX_IMAGE_PIXELS"),
    "PNG text limit": ("PIL.PngImagePlugin", "PIL.PngImagePlugin.MAX_TEXT_CHUNK = 10**8", "PIL.PngImagePlugin.MAX_TEXT_CHUNK"),
    "image extension": ("PIL.Image", "PIL.Image.register_extension('PNG', '.scan')", "PIL.Image.registered_extensions().get('.scan')"),
    "hub folder": ("torch.hub", "torch.hub.set_dir('models')", "torch.hub.get_dir()"),
    "cuDNN benchmark": ("torch", "torch.backends.cudnn.benchmark = True", "torch.backends.cudnn.benchmark"),
    "cuDNN deterministic": ("torch", "torch.backends.cudnn.deterministic = True", "torch.backends.cudnn.deterministic"),
    "oneDNN off": ("torch", "torch.backends.mkldnn.enabled = False", "torch.backends.mkldnn.enabled"),
    "flash attention off": ("torch", "torch.backends.cuda.enable_flash_sdp(False)", "torch.backends.cuda.flash_sdp_enabled()"),
    "matmul precision": ("torch", "torch.set_float32_matmul_precision('high')", "torch.get_float32_matmul_precision()"),
    "default dtype": ("torch", "torch.set_default_dtype(torch.float64)", "torch.ones(1).dtype"),
    "deterministic algorithms": ("torch", "torch.use_deterministic_algorithms(True)", "torch.are_deterministic_algorithms_enabled()"),
    "gradients off": ("torch", "torch.set_grad_enabled(False)", "torch.is_grad_enabled()"),
    "anomaly detection": ("torch", "torch.autograd.set_detect_anomaly(True)", "torch.is_anomaly_enabled()"),
    "tensor printing": ("torch", "torch.set_printoptions(precision=2)", "str(torch.tensor(1 / 3, dtype=torch.float32))"),
    "safe globals": ("torch", "torch.serialization.add_safe_globals([range])", "range in torch.serialization.get_safe_globals()"),
    "tensor method": ("torch", "torch.Tensor.twice = lambda self: 2 * self", "torch.ones(1).twice().item()"),
    "colormap": ("matplotlib.colors", "matplotlib.colormaps.register(matplotlib.colors.ListedColormap(['red'], name='mine'))", "matplotlib.colormaps['mine'].colors"),
    "style": ("matplotlib.pyplot as plt", "plt.style.use('ggplot')", "plt.rcParams['axes.facecolor']"),
    "rcParams": ("matplotlib.pyplot as plt", "plt.rcParams['savefig.dpi'] = 321", "plt.rcParams['savefig.dpi']"),
    "backend": ("matplotlib", "matplotlib.use('svg')", "matplotlib.get_backend()"),
    "named colour": ("matplotlib.colors", "matplotlib.colors.get_named_colors_mapping()['brand'] = '#123456'", "matplotlib.colors.to_hex('brand')"),
    "pandas display": ("pandas as pd", "pd.options.display.max_rows = 7", "pd.get_option('display.max_rows')"),
    "pandas float format": ("pandas as pd", "pd.set_option('display.float_format', lambda x: f'{x:.1f}!')", "str(pd.Series([1.25]))"),
    "pandas accessor": ("pandas as pd", "pd.api.extensions.register_series_accessor('mine')(type('Mine', (), {'__init__': lambda self, series: None, 'unit': 'm'}))", "pd.Series([1]).mine.unit"),
    "pandas method": ("pandas as pd", "pd.DataFrame.width = lambda self: self.shape[1]", "pd.DataFrame({'a': [1]}).width()"),
    "progress_apply": ("tqdm, pandas as pd", "tqdm.tqdm.pandas(disable=True)", "pd.Series([-1]).progress_apply(abs).tolist()"),
    "tqdm monitor": ("tqdm", "tqdm.tqdm.monitor_interval = 0", "tqdm.tqdm.monitor_interval"),
    "NumPy errors": ("numpy as np", "np.seterr(divide='raise')", "np.geterr()"),
    "NumPy printing": ("numpy as np", "np.set_printoptions(precision=2)", "str(np.array([1 / 3]))"),
    "NumPy's old alias": ("numpy as np", "np.float = float", "np.float('1.5')"),
    "masked printing": ("numpy.ma", "numpy.ma.masked_print_option.set_display('?')", "str(numpy.ma.masked_less([1, 2], 2))"),
    "polynomial printing": ("numpy.polynomial", "numpy.polynomial.set_default_printstyle('ascii' if __import__('os').name == 'posix' else 'unicode')", "ascii(str(numpy.polynomial.Polynomial([1, 2, 3])))"),
    "scikit-learn config": ("sklearn", "sklearn.set_config(assume_finite=True)", "sklearn.get_config()['assume_finite']"),
    "SciPy errors": ("scipy.special", "scipy.special.seterr(singular='raise')", "scipy.special.geterr()['singular']"),
    "mpmath precision": ("mpmath", "mpmath.mp.dps = 40", "str(mpmath.mpf(1) / 3)"),
    "mpmath printing": ("mpmath", "mpmath.mp.pretty = True", "repr(mpmath.mpf(2))"),
    "HDF5 order": ("h5py", "h5py.get_config().track_order = True", "h5py.get_config().track_order"),
    "attrs validators": ("attrs, attr", "attrs.validators.set_disabled(True)", "attrs.validators.get_disabled()"),
    "pydantic default": ("pydantic", "pydantic.BaseModel.model_config['str_to_lower'] = True", "pydantic.create_model('Item', name=(str, 'a'))(name='B').name"),
    "URL opener": ("urllib.request", "opener = urllib.request.build_opener(); opener.addheaders = [('User-Agent', 'mine')]; urllib.request.install_opener(opener)", "urllib.request._opener.addheaders"),
    "URL scheme": ("urllib.parse", "urllib.parse.uses_relative.append('s3'); urllib.parse.uses_netloc.append('s3')", "urllib.parse.urljoin('s3://bucket/a/b', 'c')"),
    "HTTPS context": ("ssl", "ssl._create_default_https_context = ssl._create_unverified_context", "ssl._create_default_https_context().check_hostname"),
    "header limit": ("http.client", "http.client._MAXHEADERS = 1000", "http.client._MAXHEADERS"),
    "HTTP version": ("http.client", "http.client.HTTPConnection._http_vsn_str = 'HTTP/1.0'", "http.client.HTTPConnection._http_vsn_str"),
    "socket timeout": ("socket", "socket.setdefaulttimeout(900)", "socket.getdefaulttimeout()"),
    "virtual subclass": ("numbers, decimal", "numbers.Real.register(decimal.Decimal)", "isinstance(decimal.Decimal(1), numbers.Real)"),
    "collections' old alias": ("collections.abc", "collections.Mapping = collections.abc.Mapping", "isinstance({}, collections.Mapping)"),
    "decimal precision": ("decimal", "decimal.getcontext().prec = 9", "decimal.Decimal(1) / 3"),
    "decimal default": ("decimal", "decimal.DefaultContext.rounding = decimal.ROUND_UP", "decimal.Context().rounding"),
    "logger class": ("logging", "logging.setLoggerClass(type('MyLogger', (logging.Logger,), {}))", "logging.getLoggerClass().__name__"),
    "record factory": ("logging", "logging.setLogRecordFactory(type('MyRecord', (logging.LogRecord,), {'run': 7}))", "logging.makeLogRecord({}).run"),
    "level name": ("logging", "logging.addLevelName(5, 'TRACE')", "logging.getLevelName(5)"),
    "logger level": ("logging", "logging.getLogger('study').setLevel('ERROR')", "logging.getLogger('study.part').getEffectiveLevel()"),
    "log times in UTC": ("logging, time", "logging.Formatter.converter = time.gmtime", "logging.Formatter.converter.__name__"),
    "warning filter": ("warnings", "warnings.filterwarnings('error', 'mine')", "[row[0] for row in warnings.filters if getattr(row[1], 'pattern', '') == 'mine']"),
    "warning format": ("warnings", "warnings.formatwarning = lambda message, *args, **kwargs: f'{message}\\n'", "warnings.formatwarning('a', UserWarning, 'b', 1)"),
    "new builtin": ("builtins", "builtins.PROJECT = 'study'", "eval('PROJECT', {})"),
    "gettext's builtin": ("gettext, builtins", "gettext.install('study', names=['ngettext'])", "builtins.ngettext('a', 'b', 2)"),
    "JSON default": ("json", "json.JSONEncoder.default = lambda self, value: sorted(value)", "json.dumps({2, 1})"),
    "MagicMock": ("getpass, unittest.mock", "unittest.mock.patch('getpass.getuser', unittest.mock.MagicMock(return_value='mocked')).start()", "getpass.getuser()"),
    "mocked module": ("sys, unittest.mock", "sys.modules['absent_library'] = unittest.mock.MagicMock(version=3)", "__import__('absent_library').version"),
    "exception hook": ("sys", "sys.excepthook = lambda *error: 'mine'", "sys.excepthook.__name__"),
    "thread exception hook": ("threading", "threading.excepthook = lambda error: 'mine'", "threading.excepthook.__name__"),
    "recursion limit": ("sys", "sys.setrecursionlimit(4321)", "sys.getrecursionlimit()"),
    "digits of an int": ("sys", "sys.set_int_max_str_digits(0)", "sys.get_int_max_str_digits()"),
    "arguments": ("sys", "sys.argv = ['train', '--fast']", "sys.argv"),
    "collector": ("gc", "gc.set_threshold(5000)", "gc.get_threshold()[0]"),
    "CSV field limit": ("csv", "csv.field_size_limit(10**7)", "csv.field_size_limit()"),
    "CSV dialect": ("csv", "csv.register_dialect('pipes', delimiter='|')", "list(csv.reader(['a|b'], 'pipes'))"),
    "MIME type": ("mimetypes", "mimetypes.add_type('text/x-mine', '.mine')", "mimetypes.guess_type('a.mine')"),
    "first weekday": ("calendar", "calendar.setfirstweekday(6)", "calendar.monthcalendar(2021, 5)[0]"),
    "SQLite adapter": ("sqlite3", "sqlite3.register_adapter(range, len)", "sqlite3.connect(':memory:').execute('select ?', [range(3)]).fetchone()"),
    "codec error handler": ("codecs", "codecs.register_error('dash', lambda error: ('-', error.end))", "'é'.encode('ascii', 'dash')"),
    "XML prefix": ("xml.etree.ElementTree as ET", "ET.register_namespace('mine', 'urn:mine')", "ET.tostring(ET.Element('{urn:mine}a'))"),
    "temporary folder": ("tempfile, os", "os.mkdir('t'); tempfile.tempdir = os.path.abspath('t')", "tempfile.gettempdir()"),
    "unpack format": ("shutil", "shutil.register_unpack_format('mine', ['.mine'], lambda *paths: None)", "[row[0] for row in shutil.get_unpack_formats()]"),
    "reducer": ("copyreg, copy", "copyreg.pickle(type({}.keys()), lambda keys: (list, (list(keys),)))", "copy.copy({1: 2}.keys())"),
    "environment": ("os", "os.environ['STUDY_MODE'] = 'fast'", "os.getenv('STUDY_MODE')"),
}  # fmt: skip

# IPython puts this one back after each statement, so it is made again where the pool starts.
UNDONE_BY_IPYTHON = "exception hook"

PRELUDE = """
    import multiprocessing
    looks = {}

    def attempt(function, *args):
        try:
            return repr(function(*args))
        except Exception as error:
            return f"raised {error!r}"
"""

COMPARE = f"""
    with __import__("contextlib").nullcontext():
        {SETTINGS[UNDONE_BY_IPYTHON][1]}
        in_kernel = {{name: attempt(look) for name, look in looks.items()}}
        with multiprocessing.Pool(1) as pool:
            in_worker = {{name: attempt(pool.apply, attempt, [look]) for name, look in looks.items()}}
"""


def packages_of(name):
    return [part.split()[0].partition(".")[0] for part in SETTINGS[name][0].split(",")]


def is_installed(name):
    return all(map(importlib.util.find_spec, packages_of(name)))


@pytest.fixture(scope="module")
def seen():
    """What each expression gave before the settings, after them, and in a worker; and warnings."""
    rows = {name: row for name, row in SETTINGS.items() if is_installed(name)}
    with StateKernel() as kernel:
        kernel.load()
        kernel.run(PRELUDE)
        for n, (name, (imports, _, expression)) in enumerate(rows.items()):
            kernel.run(
                f"import {imports}\ndef look_{n}(): return {expression}\nlooks[{name!r}] = look_{n}"
            )
        before = kernel.value("{name: attempt(look) for name, look in looks.items()}")
        errors = {name: kernel.attempt(setting).error for name, (_, setting, _) in rows.items()}
        kernel.run(COMPARE)
        return (
            errors,
            before,
            kernel.value("in_kernel"),
            kernel.value("in_worker"),
            kernel.not_sent(),
        )


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_follows_or_is_warned_of(name, seen):
    if not is_installed(name):
        pytest.skip(f"needs {SETTINGS[name][0]}")
    *answers, warnings = seen
    error, before, in_kernel, in_worker = (answer[name] for answer in answers)
    assert not error
    assert in_kernel != before and not in_kernel.startswith("raised"), "the row itself is at fault"
    if not any(mentions(warnings, package) for package in packages_of(name)):
        assert in_worker == repr(in_kernel), f"`{SETTINGS[name][1]}` was lost with no warning"
