"""Ordinary use of more libraries gives no warning. A row whose library is missing is left out."""

import pytest

from tests.state.modules.test_ordinary_use import check_ordinary_use

pytestmark = pytest.mark.libraries

# Each row is what it imports, and the body of a function whose result is the same in any process.
LIGHT = {
    "arrow": ("arrow", "return arrow.get('2021-05-03T10:00').to('Europe/Oslo').format('D MMMM', locale='fr')"),
    "Beautiful Soup": ("bs4", "return bs4.BeautifulSoup('<p><b>a</b>&eacute;</p>', 'html.parser').select_one('p').text"),
    "click": ("click, click.testing", "return click.testing.CliRunner().invoke(click.command()(lambda: click.echo('a'))).output"),
    "Faker": ("faker", "fake = faker.Faker()\nfake.seed_instance(1)\nreturn fake.name(), fake.address()"),
    "httpx": ("httpx", "with httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, json=[1]))) as client:\n    return client.get('http://localhost/').json()"),
    "lxml": ("lxml.etree, lxml.html", "return lxml.etree.fromstring('<a><b>1</b></a>').xpath('//b/text()'), lxml.html.fromstring('<p>a</p>').text"),
    "NetworkX": ("networkx as nx", "graph = nx.karate_club_graph()\nreturn nx.shortest_path_length(graph, 0, 33), nx.triangles(graph, 0)"),
    "openpyxl": ("openpyxl, io", "book = openpyxl.Workbook()\nbook.active.append([1, 'a'])\nbook.save(buffer := io.BytesIO())\nreturn list(openpyxl.load_workbook(buffer).active.values)"),
    "pytz": ("pytz, datetime", "return str(pytz.timezone('Asia/Tokyo').localize(datetime.datetime(2021, 1, 1))), pytz.country_names['no'], len(pytz.common_timezones)"),
    "PyYAML": ("yaml", "return yaml.safe_load(yaml.safe_dump({'a': [1, 2.5]}))"),
    "regex": ("regex", r"return regex.findall(r'\p{L}+', 'é a1'), regex.sub('a', 'b', 'aa')"),
    "requests": ("requests", "return requests.Request('GET', 'http://localhost/', params={'a': 'é'}).prepare().url"),
    "rich": ("rich.console, rich.table, rich.syntax, io", "console = rich.console.Console(file=io.StringIO(), width=20, force_jupyter=False, color_system=None)\nconsole.print(rich.table.Table('a'), rich.syntax.Syntax('a = 1', 'python'))\nreturn console.file.getvalue()"),
    "Shapely": ("shapely", "return round(shapely.Point(0, 0).buffer(1).intersection(shapely.box(0, 0, 1, 1)).area, 4)"),
    "SQLAlchemy": ("sqlalchemy as sa, sqlalchemy.orm", """
        engine, table = sa.create_engine('sqlite://'), sa.Table('t', sa.MetaData(), sa.Column('x', sa.Integer))
        table.create(engine)
        with sa.orm.Session(engine) as session:
            session.execute(table.insert(), [{'x': 1}, {'x': 2}])
            return session.scalar(sa.select(sa.func.sum(table.c.x)))
    """),
    "tabulate": ("tabulate", "return tabulate.tabulate([[1, 'a']], ['n', 's'], 'github')"),
    "pint": ("pint", "return str((3 * pint.UnitRegistry().km).to('m'))"),
    "loguru": ("loguru", "lines = []\nsink = loguru.logger.add(lines.append, format='{message}')\nloguru.logger.trace('a'), loguru.logger.remove(sink)\nreturn lines"),
    "gymnasium": ("gymnasium", "return gymnasium.make('CartPole-v1').reset(seed=0)[0].round(4).tolist()"),
}  # fmt: skip

# `.ci/libraries` does not install these.
HEAVY = {
    "Astropy": ("astropy.units, astropy.time", "return str((3 * astropy.units.Unit('km/s')).to('m/h')), astropy.time.Time('2021-01-01').mjd"),
    "Biopython": ("Bio.Seq, Bio.SeqIO, io", "return str(Bio.Seq.Seq('ATGGCC').translate()), Bio.SeqIO.read(io.StringIO('>a\\nAC'), 'fasta').id"),
    "DuckDB": ("duckdb", "return duckdb.connect().sql('select 1 + 1').fetchall()"),
    "LightGBM": ("lightgbm, numpy", "X = numpy.arange(80.0).reshape(40, 2)\nreturn lightgbm.LGBMRegressor(n_estimators=2, verbose=-1, n_jobs=1).fit(X, X[:, 0]).predict(X[:1]).round(4).tolist()"),
    "NLTK": ("nltk", "return nltk.PorterStemmer().stem('running'), nltk.wordpunct_tokenize('a, b'), nltk.FreqDist('aab').most_common(1)"),
    "OpenCV": ("cv2, numpy", "return cv2.resize(numpy.eye(4, dtype='uint8') * 200, (2, 2)).tolist()"),
    "Plotly": ("plotly.graph_objects", "return plotly.graph_objects.Figure(plotly.graph_objects.Bar(y=[1, 2])).to_dict()['data']"),
    "Polars": ("polars", "return polars.DataFrame({'k': list('aab'), 'v': [1, 2, 4]}).group_by('k').sum().sort('k').rows()"),
    "scikit-image": ("skimage.filters, skimage.transform, numpy", "return skimage.transform.resize(skimage.filters.sobel(numpy.eye(6)), (2, 2)).round(4).tolist()"),
    "seaborn": ("seaborn, matplotlib.pyplot as plt", "axes = seaborn.histplot([1, 2, 2, 3], ax=plt.figure().gca())\nplt.close(axes.figure)\nreturn [float(bar.get_height()) for bar in axes.patches]"),
    "statsmodels": ("statsmodels.formula.api, pandas as pd", "return statsmodels.formula.api.ols('y ~ x', pd.DataFrame({'x': [1, 2, 3], 'y': [2, 4, 7]})).fit().params.round(4).tolist()"),
    "xarray": ("xarray", "return xarray.DataArray([[1, 2], [3, 4]], dims=['a', 'b'], coords={'a': [5, 6]}).sel(a=6).mean().item()"),
    "XGBoost": ("xgboost, numpy", "X = numpy.arange(80.0).reshape(40, 2)\nreturn xgboost.XGBRegressor(n_estimators=2, n_jobs=1).fit(X, X[:, 0]).predict(X[:1]).round(3).tolist()"),
}  # fmt: skip


@pytest.mark.timeout(600)
@pytest.mark.parametrize("imported", ["after loading", "before loading"])
def test_light_libraries(imported):
    check_ordinary_use(LIGHT, imported)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("imported", ["after loading", "before loading"])
def test_heavy_libraries(imported):
    pytest.importorskip("astropy")
    check_ordinary_use(HEAVY, imported)
