"""Ordinary use of a library gives no warning, and leaves it working in a worker.

First use fills caches, imports lazily and sets flags. None of that is configuration, and a worker
that got a flag without the thing that it stands for would fail here.
"""

import importlib.util
import textwrap

import pytest

from tests.kernel import ABOUT_LOAD
from tests.state.modules.support import StateKernel

# Each row is what it imports, and the body of a function whose result is the same in any process.
STANDARD_LIBRARY = {
    "re": ("re", r"return re.sub(r'(\w+)@', r'\1 at ', 'a@b'), re.findall('[ab]', 'cab')"),
    "json": ("json", "return json.loads(json.dumps({'a': [1.5, None]}, indent=1))"),
    "logging": ("logging, io", """
        logger, handler = logging.getLogger('study'), logging.StreamHandler(io.StringIO())
        logger.addHandler(handler)
        logger.warning('step %d', 1)
        logger.removeHandler(handler)
        return handler.stream.getvalue()
    """),
    "warnings": ("warnings", """
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter('always')
            warnings.warn('old')
        return len(caught)
    """),
    "files": ("tempfile, pathlib, shutil, glob, filecmp, fnmatch", """
        with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile():
            (path := pathlib.Path(folder, 'a.txt')).write_text('a')
            copy = shutil.copy(path, path.with_stem('b'))
            shutil.make_archive(f'{folder}/all', 'gztar', folder, 'a.txt')
            return filecmp.cmp(path, copy), sorted(glob.glob('*.*', root_dir=folder))
    """),
    "archives": ("zipfile, gzip, io", """
        with zipfile.ZipFile(buffer := io.BytesIO(), 'w', zipfile.ZIP_DEFLATED) as archive:
            archive.writestr('a', gzip.compress(b'a'))
        return gzip.decompress(zipfile.ZipFile(buffer).read('a'))
    """),
    "uuid": ("uuid", "return uuid.uuid4().version, uuid.uuid1(node=1).version, str(uuid.uuid5(uuid.NAMESPACE_OID, 'a'))"),
    "asyncio": ("asyncio, concurrent.futures", """
        async def both():
            return await asyncio.gather(asyncio.sleep(0, 1), asyncio.to_thread(abs, -2))
        with concurrent.futures.ThreadPoolExecutor(1) as threads:  # The kernel's loop is running.
            return threads.submit(asyncio.run, both()).result()
    """),
    "threads": ("concurrent.futures, multiprocessing.pool", """
        with concurrent.futures.ThreadPoolExecutor(2) as threads, multiprocessing.pool.ThreadPool(2) as pool:
            return list(threads.map(abs, [-1, -2])), pool.map(abs, [-3])
    """),
    "subprocess": ("subprocess, sys", "return subprocess.check_output([sys.executable, '-SIc', 'print(1)'], text=True)"),
    "strptime": ("datetime, calendar", "return datetime.datetime.strptime('3 May 2021', '%d %B %Y').isoformat(), calendar.month(2021, 5)"),
    "zoneinfo": ("zoneinfo, datetime", """
        names = sorted(zoneinfo.available_timezones() & {'Europe/Oslo'})
        return [str(datetime.datetime(2021, 7, 1, tzinfo=zoneinfo.ZoneInfo(name))) for name in names]
    """),
    "mimetypes": ("mimetypes", "return mimetypes.guess_type('a.png'), mimetypes.guess_extension('text/csv')"),
    "platform": ("platform, sysconfig", "return platform.platform(), platform.machine(), sysconfig.get_paths(), sysconfig.get_config_var('EXT_SUFFIX')"),
    "sqlite3": ("sqlite3, contextlib", """
        with contextlib.closing(sqlite3.connect(':memory:')) as database:
            return database.execute('select ? + 1', [1]).fetchall()
    """),
    "email": ("email, email.message, email.policy", """
        message = email.message.EmailMessage()
        message['Subject'] = 'Grüße'
        message.set_content('é')
        return str(email.message_from_bytes(bytes(message), policy=email.policy.default)['Subject'])
    """),
    "urllib": ("urllib.parse, urllib.request", """
        with urllib.request.urlopen('data:,a%20b') as reply:
            return reply.read(), urllib.parse.quote('é /'), urllib.parse.urlsplit('s://a/b?c').path
    """),
    "gettext": ("gettext, argparse", """
        parser = argparse.ArgumentParser('tool')
        parser.add_argument('--n', type=int)
        return gettext.gettext('a'), parser.parse_args(['--n', '1']).n, parser.format_usage()
    """),
    "metadata": ("importlib.metadata, pkgutil", """
        scripts = importlib.metadata.entry_points(group='console_scripts')
        return importlib.metadata.version('ipython'), len(scripts), len(pkgutil.get_data('json', 'tool.py'))
    """),
    "inspect": ("inspect, textwrap, pydoc, traceback", """
        traceback.format_stack()
        return inspect.getsource(textwrap.dedent), str(inspect.signature(divmod)), inspect.getmodule(textwrap.wrap.__code__).__name__, pydoc.render_doc(len)
    """),
    "typing": ("typing, collections.abc, numbers", """
        @typing.runtime_checkable
        class Sized(typing.Protocol):
            def __len__(self) -> typing.Optional[typing.List[int]]: ...
        @typing.overload
        def scale(value: int): ...
        return isinstance([], Sized), isinstance({}, collections.abc.Mapping), isinstance(1, numbers.Real), str(typing.get_type_hints(Sized.__len__))
    """),
    "enum": ("enum, re, socket", "return (enum.Flag('Mode', 'R W')(3)).value, (re.I | re.S | re.X).value, (socket.AI_PASSIVE | socket.AI_CANONNAME).value"),
    "dataclasses": ("dataclasses, collections, copy, pickle, fractions", """
        Point = dataclasses.make_dataclass('Point', ['x'], slots=True)
        Pair = collections.namedtuple('Pair', 'a b')
        return dataclasses.asdict(copy.deepcopy(Point(1))), Pair(1, 2)._asdict(), str(pickle.loads(pickle.dumps(fractions.Fraction(1, 3))))
    """),
    "ctypes": ("ctypes", """
        twice = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(lambda n: 2 * n)
        return twice(4), list((ctypes.c_short * 3)(1, 2)), ctypes.pointer(ctypes.c_double(1.5))[0], bool(ctypes.pythonapi.Py_IsInitialized())
    """),
    "numbers": ("decimal, statistics, random", "random.random()\nreturn str(decimal.Decimal(1) / 3), statistics.stdev([1, 2, 4]), random.Random(1).gauss()"),
    "encodings": ("base64, hashlib, html", "return base64.b85encode(b'abcd'), base64.b32decode(base64.b32encode(b'a')), 'é'.encode('cp850'), 'é'.encode('idna'), hashlib.new('sha3_256').hexdigest(), html.unescape('&eacute;')"),
    "formats": ("csv, configparser, tomllib, xml.etree.ElementTree, pprint, string", """
        (parser := configparser.ConfigParser()).read_string('[a]\\nb = yes')
        tree = xml.etree.ElementTree.fromstring('<a><b>1</b></a>')
        return list(csv.reader(['a,b'])), parser.getboolean('a', 'b'), tomllib.loads('a = 1'), tree.findtext('.//b'), pprint.pformat({1: 2}), string.Template('$a').substitute(a=1)
    """),
    "mock": ("unittest.mock, os", """
        with unittest.mock.patch('os.getlogin', return_value='me'):
            return os.getlogin()
    """),
}  # fmt: skip

LIBRARIES = {
    "numpy": ("numpy as np", """
        np.random.rand(3)
        a = np.random.default_rng(0).normal(size=(4, 4))
        values = np.linalg.svd(a)[1], np.fft.rfft(a[0]).real, np.ma.masked_less(a, 0).mean(), np.polyfit(a[0], a[1], 1), np.median(a)
        return [np.round(value, 6).tolist() for value in values], str(a), str(np.finfo('f4').eps), np.iinfo('i2').max
    """),
    "pandas": ("pandas as pd, io", """
        frame = pd.DataFrame({'k': list('aab'), 'v': [1, 2, 4], 't': pd.date_range('2021-01-30', periods=3)})
        merged = frame.merge(frame.groupby('k').v.mean().reset_index(), on='k')
        read = pd.read_csv(io.StringIO(merged.to_csv(index=False)), parse_dates=['t'])
        months = read.set_index('t').v_x.resample('MS').sum()
        return str(read), months.tolist(), frame.query('v > 1').k.str.upper().tolist(), str(pd.to_datetime('3 May 2021', utc=True)), frame.pivot_table('v', 'k').to_json(), frame.describe()._repr_html_()
    """),
    "pandas plot": ("pandas as pd, matplotlib.pyplot as plt", """
        axes = pd.Series([1, 3, 2], pd.date_range('2021-01-01', periods=3)).plot()
        axes.figure.canvas.draw()
        plt.close(axes.figure)
        return [label.get_text() for label in axes.get_xticklabels()]
    """),
    "matplotlib": ("matplotlib.pyplot as plt, io, zlib", """
        figure, (left, right) = plt.subplots(1, 2, figsize=(4, 2), dpi=50, layout='constrained')
        left.plot([1, 10], label=r'$\\sqrt{x^2}$')
        left.legend()
        left.set_yscale('log')
        figure.colorbar(right.imshow([[1, 2], [3, 4]], cmap='magma'))
        for kind in ('png', 'svg', 'pdf', 'rgba'):
            figure.savefig(buffer := io.BytesIO(), format=kind)
        plt.close(figure)
        return zlib.crc32(buffer.getvalue())
    """),
    "scikit-learn": ("sklearn.datasets, sklearn.ensemble, sklearn.linear_model, sklearn.model_selection, sklearn.pipeline, sklearn.preprocessing", """
        X, y = sklearn.datasets.load_iris(return_X_y=True)
        model = sklearn.pipeline.make_pipeline(sklearn.preprocessing.StandardScaler(), sklearn.linear_model.LogisticRegression())
        forest = sklearn.ensemble.RandomForestClassifier(4, random_state=0, n_jobs=2).fit(X, y)
        scores = sklearn.model_selection.cross_val_score(model, X, y, cv=2, n_jobs=2)
        return scores.round(6).tolist(), forest.score(X, y), repr(model.fit(X, y)), bool(model._repr_html_())
    """),
    "scipy": ("scipy.stats, scipy.optimize, scipy.sparse, scipy.fft, scipy.integrate", """
        scipy.stats.norm.rvs(size=2)
        values = scipy.stats.ttest_ind([1, 2, 3], [2, 4, 7]).pvalue, scipy.stats.gamma(2).cdf(1), scipy.optimize.minimize(lambda x: (x[0] - 1) ** 2, [0]).x[0], scipy.sparse.eye(3).tocsr().sum(), scipy.fft.dct([1, 2])[0], scipy.integrate.quad(abs, 0, 1)[0]
        return [round(float(value), 5) for value in values]
    """),
    "PIL": ("PIL.Image, PIL.ImageFilter, io", """
        image, seen = PIL.Image.new('RGB', (8, 8), 'teal').filter(PIL.ImageFilter.BLUR), []
        for kind in ('PNG', 'JPEG', 'TIFF', 'GIF'):
            image.save(buffer := io.BytesIO(), kind)
            seen.append(PIL.Image.open(buffer).convert('L').resize((2, 2)).tobytes())
        return seen
    """),
    "torch": ("torch, torch.utils.data, io", """
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters())
        data = torch.utils.data.TensorDataset(torch.randn(8, 3), torch.randn(8, 1))
        for workers in (0, 1):
            for x, y in torch.utils.data.DataLoader(data, 4, shuffle=True, num_workers=workers):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
        torch.save(model.state_dict(), buffer := io.BytesIO())
        buffer.seek(0)
        model.load_state_dict(torch.load(buffer))
        with torch.no_grad():
            return str(model.eval()(torch.ones(3)))
    """),
    "tqdm": ("tqdm, tqdm.auto", "return sum(tqdm.tqdm(range(5))), sum(tqdm.auto.tqdm(range(5)))"),
    "h5py": ("h5py, tempfile", """
        with tempfile.TemporaryDirectory() as folder:
            with h5py.File(f'{folder}/a.h5', 'w') as file:
                file.create_dataset('a', data=[1, 2], compression='gzip').attrs['unit'] = 'm'
            with h5py.File(f'{folder}/a.h5') as file:
                return file['a'][:].tolist(), file['a'].attrs['unit']
    """),
    "pydantic": ("pydantic", """
        class Order(pydantic.BaseModel):
            items: list[int] = pydantic.Field(min_length=1)
        return Order(items=['1']).model_dump_json(), Order.model_json_schema(), pydantic.TypeAdapter(float).validate_python('2')
    """),
    "sympy": ("sympy", """
        x = sympy.Symbol('x')
        return str(sympy.integrate(sympy.sin(x) ** 2, x)), str(sympy.solve(x ** 2 - 2)), sympy.lambdify(x, x ** 2)(3), sympy.prime(50)
    """),
    "jinja2": ("jinja2", "return jinja2.Template('{% for a in b %}{{ a | upper }} {% endfor %}').render(b='cd')"),
    "attrs": ("attrs", "return attrs.asdict(attrs.make_class('Point', ['x'], slots=True)(1))"),
}  # fmt: skip

# What only a notebook does, and what it needs.
HABITS = {
    "%timeit -n 1 -r 1 sum(range(9))": "IPython",
    "%time sorted('cab')": "IPython",
    "len?": "IPython",
    "from IPython.display import HTML, Markdown\ndisplay(HTML('<b>a</b>'), Markdown('*a*'))": "IPython",
    "import asyncio\nawait asyncio.sleep(0)": "IPython",
    "%matplotlib inline\nplt.hist([1, 2, 2])\nplt.title('$a_1$')\nplt.show()": "matplotlib",
    "pd.DataFrame({'a': [1, 2]})": "pandas",
}


ASK_WORKERS = """
    import multiprocessing, traceback
    from concurrent.futures import ProcessPoolExecutor

    def attempt(use):
        try:
            return repr(use())
        except Exception:
            return traceback.format_exc()

    def end_idle_children():  # A process that exits waits for them, and loky's idle for minutes.
        for child in multiprocessing.active_children():
            child.terminate()

    with multiprocessing.Pool(1) as pool:
        assert pool.map(abs, [-1]) == [1]
    with ProcessPoolExecutor(1) as pool:  # Unlike a Pool's, its worker may have workers.
        in_worker = dict(zip(uses, pool.map(attempt, uses.values())))
        pool.submit(end_idle_children).result()
"""


def test_a_template_in_a_global_renders(kernel):
    pytest.importorskip("jinja2")
    kernel.run("""
        import jinja2
        environment = jinja2.Environment()
        environment.filters["twice"] = lambda value: 2 * value
        template = environment.from_string("{{ a | twice }}")
        with mp.Pool(1) as pool:
            assert pool.apply(lambda: template.render(a=2)) == "4"
    """)


def packages_of(imports):
    return {name.split()[0].partition(".")[0] for name in imports.split(",")}


def complete(kernel, text):
    reply = kernel.client.complete(text, reply=True, timeout=100)
    assert reply["content"]["status"] == "ok"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("imported", ["after loading", "before loading"])
@pytest.mark.parametrize("table", [STANDARD_LIBRARY, LIBRARIES], ids=["standard", "installed"])
def test_ordinary_use_gives_no_warning_and_the_same_results(table, imported):
    check_ordinary_use(table, imported)


def check_ordinary_use(table, imported):
    rows = {
        name: (imports, textwrap.indent(textwrap.dedent(body).strip("\n"), "    "))
        for name, (imports, body) in table.items()
        if all(map(importlib.util.find_spec, packages_of(imports)))
    }
    packages = {"IPython"}.union(*(packages_of(imports) for imports, _ in rows.values()))
    with StateKernel() as kernel:
        if imported == "after loading":
            kernel.load()
        cells = [kernel.run("uses, in_kernel = {}, {}")]
        for n, (name, (imports, body)) in enumerate(rows.items()):
            code = f"import {imports}\ndef use_{n}():\n{body}\nuses[{name!r}] = use_{n}"
            cells.append(kernel.run(code))
        if imported == "before loading":
            # Half have then been used already, and half are first used with mpnb watching.
            cells += [kernel.run(f"uses[{name!r}]()") for name in list(rows)[1::2]]
            kernel.load()
        cells += [kernel.run(code) for code, needs in HABITS.items() if needs in packages]
        cells.append(kernel.fail("import json\njson.loads('{')"))
        complete(kernel, "pd.DataFrame.gro" if "pandas" in packages else "json.lo")
        cells += [kernel.run(f"in_kernel[{name!r}] = repr(uses[{name!r}]())") for name in rows]
        cells.append(kernel.run(ASK_WORKERS))

        findings = [found for found in kernel.findings() if found["code"] not in ABOUT_LOAD]
        assert not findings, "\n".join(found["message"] for found in findings)
        said = [line for cell in cells for line in cell.output.splitlines() if "mpnb:" in line]
        assert [line for line in said if not any(code in line for code in ABOUT_LOAD)] == []
        assert kernel.value("in_worker") == kernel.value("in_kernel")
