"""What datasets and globals often hold gives the notebook's answer in a worker."""

import importlib.util

import pytest

from tests.integrations.notebook import findings, needs, notebook
from tests.kernel import PRELUDE

pytestmark = needs()

_PICTURES = (
    "import numpy as np\npictures = np.arange(3 * 32 * 32, dtype='uint8').reshape(3, 32, 32)\n"
)
REFUSED = {"duckdb", "av"}  # A session's settings, and a decoder's state, cannot be read.
# By name: the library, a cell that makes `held`, and an expression that uses it.
ROWS = {
    "duckdb": ("duckdb", """
        with duckdb.connect("shop.duckdb") as db:
            db.execute("create table sales as select * from range(5) t(n)")
        held = duckdb.connect("shop.duckdb", read_only=True)
        held.execute("set default_order = 'desc'")
    """, "held.execute('select n from sales order by n').fetchall()"),
    "pymongo": ("pymongo", """
        held = pymongo.MongoClient("mongodb://127.0.0.1:9/?appname=shop", connect=False, tz_aware=True).shop.sales
    """, "held.full_name, held.codec_options.tz_aware, held.database.client.options.pool_options.appname"),
    "redis": ("redis", """
        held = redis.Redis("127.0.0.1", 9, db=3)
    """, "held.get_connection_kwargs()['db'], type(held.connection_pool).__name__"),
    "boto3": ("boto3", """
        held = boto3.client("s3", "eu-west-1", endpoint_url="http://127.0.0.1:9", aws_access_key_id="a", aws_secret_access_key="b")
    """, "held.generate_presigned_url('get_object', {'Bucket': 'b', 'Key': 'k'}).partition('?')[0]"),
    "requests": ("requests", """
        held = requests.Session()
        held.headers["X-Token"], held.verify = "t", "bundle.pem"
    """, "held.headers['X-Token'], held.verify, list(held.adapters)"),
    "httpx": ("httpx", """
        held = httpx.Client(headers={"X-Token": "t"}, base_url="https://127.0.0.1:9")
    """, "held.build_request('GET', '/a').headers['X-Token'], held._transport._pool._ssl_context.verify_mode"),
    "zarr": ("zarr", _PICTURES + """
        zarr.save_array("pictures.zarr", pictures)
        held = zarr.open_array("pictures.zarr", mode="r")
    """, "int(held[1].sum())"),
    "xarray": ("xarray", _PICTURES + """
        xarray.DataArray(pictures.astype("f4"), name="a").to_netcdf("pictures.nc", engine="scipy")
        held = xarray.open_dataset("pictures.nc", engine="scipy")
    """, "float(held.a[1].sum())"),
    "rasterio": ("rasterio", _PICTURES + """
        place = rasterio.Affine(10, 0, 0, 0, -10, 0)
        with rasterio.open("tile.tif", "w", "GTiff", 32, 32, 3, "EPSG:32633", place, "uint8") as file:
            file.write(pictures)
            file.build_overviews([2])
        held = [rasterio.open("tile.tif"), rasterio.open("tile.tif", overview_level=0)]
    """, "[(each.name, each.shape, int(each.read(2).sum())) for each in held]"),
    "av": ("av", _PICTURES + """
        with av.open("clip.avi", "w") as file:
            stream = file.add_stream("rawvideo", 5, width=32, height=32, pix_fmt="gray")
            for picture in pictures:
                file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "gray")))
        held = av.open("clip.avi")
    """, "held.seek(0), [int(frame.to_ndarray().sum()) for frame in held.decode(video=0)]"),
    "cv2": ("cv2", _PICTURES + """
        held = cv2.createCLAHE(3.0, (2, 4)), cv2.ORB_create(7, edgeThreshold=3), cv2.SIFT_create(9)
    """, "int(held[0].apply(pictures[0]).sum()), held[1].getEdgeThreshold(), held[2].getNFeatures()"),
    "pillow": ("PIL", _PICTURES + """
        from PIL import Image
        first, *rest = map(Image.fromarray, pictures + np.arange(3, dtype="uint8")[:, None, None])
        first.save("pages.tif", save_all=True, append_images=rest)
        held = Image.open("pages.tif")
    """, "held.format, held.n_frames, held.seek(1), held.getpixel((1, 1)), held.seek(2), held.getpixel((1, 1))"),
    "pillow-unread": ("PIL", _PICTURES + """
        from PIL import Image
        Image.fromarray(pictures[0]).save("photo.jpg", exif=(tags := Image.Exif(), tags.update({274: 6}))[0])
        held = Image.open("photo.jpg")
    """, "held.getexif()[274], held.layers, held.getpixel((1, 1)) if os.getpid() != KERNEL else Image.open('photo.jpg').getpixel((1, 1))"),
    "tifffile": ("tifffile", _PICTURES + """
        tifffile.imwrite("stack.tif", pictures, photometric="minisblack")
        held = tifffile.TiffFile("stack.tif")
    """, "int(held.pages[2].asarray().sum())"),
    "nibabel": ("nibabel", _PICTURES + """
        nibabel.Nifti1Image(pictures, np.eye(4)).to_filename("scan.nii.gz")
        held = nibabel.load("scan.nii.gz", keep_file_open=True)
    """, "int(held.dataobj[1].sum())"),
    "soundfile": ("soundfile", _PICTURES + """
        soundfile.write("sound.wav", pictures.ravel() / 256, 8000)
        held = soundfile.SoundFile("sound.wav")
        held.seek(100)
    """, "held.tell(), held.read(3).tolist(), held.seek(100)"),
    "pymupdf": ("pymupdf", """
        with pymupdf.open() as file:
            file.new_page().insert_text((50, 50), "a page")
            file.save("paper.pdf")
        held = pymupdf.open("paper.pdf")
    """, "held[0].get_text()"),
    "parquet": ("pyarrow", """
        import pyarrow.parquet as pq
        pq.write_table(pyarrow.table({"n": range(6)}), "rows.parquet", row_group_size=2)
        held = pq.ParquetFile("rows.parquet")
    """, "held.read_row_group(1).to_pydict()"),
    "archives": ("zipfile", """
        import tarfile
        with zipfile.ZipFile("texts.zip", "w") as file:
            file.writestr("a.txt", "text")
        with tarfile.open("texts.tar", "w") as file:
            file.add("texts.zip")
        held = zipfile.ZipFile("texts.zip"), tarfile.open("texts.tar")
    """, "held[0].read('a.txt'), held[1].extractfile('texts.zip').read(2)"),
    "faiss": ("faiss", _PICTURES + """
        held = faiss.IndexFlatL2(32)
        held.add(pictures[0].astype("f4"))
    """, "held.ntotal, held.search(pictures[0, :1].astype('f4'), 1)[0].tolist()"),
    "sentencepiece": ("sentencepiece", """
        Path("text.txt").write_text("the quick brown fox jumps\\n" * 20)
        sentencepiece.SentencePieceTrainer.train(input="text.txt", model_prefix="m", vocab_size=24, hard_vocab_limit=False, minloglevel=2)
        held = sentencepiece.SentencePieceProcessor("m.model", add_bos=True)
    """, "held.encode('the fox')"),
    "polars": ("polars", """
        polars.DataFrame({"n": range(5)}).write_parquet("rows.parquet")
        held = polars.scan_parquet("rows.parquet").filter(polars.col("n") > 2)
    """, "held.collect()['n'].to_list()"),
    "pyproj": ("pyproj", """
        held = pyproj.Transformer.from_crs(4326, 3857, always_xy=True)
    """, "held.transform(10, 50)"),
    "shapely": ("shapely", """
        held = shapely.STRtree([shapely.box(n, 0, n + 2, 1) for n in range(4)])
    """, "held.query(shapely.Point(1.5, 0.5)).tolist()"),
    "rtree": ("rtree", """
        held = [rtree.index.Index(interleaved=False), rtree.index.Index("tiles"), rtree.index.Index()]
        for n in range(300):
            held[0].insert(n, (n, n + 2, 0, 1), {"tile": n})
            held[1].insert(n, (n, 0, n + 2, 1))
    """, "sorted(o['tile'] for o in held[0].intersection((5, 5, 0, 1), objects='raw')), list(map(len, held))"),
    "rdkit": ("rdkit", """
        from rdkit import Chem
        from rdkit.Chem import AllChem
        held = Chem.RWMol(Chem.AddHs(Chem.MolFromSmiles("CCO")))
        AllChem.EmbedMolecule(held, randomSeed=1)
        held.SetProp("_Name", "ethanol"), held.GetAtomWithIdx(0).SetIntProp("site", 4)
    """, "type(held).__name__, held.GetProp('_Name'), held.GetAtomWithIdx(0).GetIntProp('site'), held.GetConformer().GetPositions().tolist()"),
}  # fmt: skip


@pytest.mark.parametrize("name", ROWS)
def test_a_global_gives_the_notebooks_answer(name):
    library, cell, expression = ROWS[name]
    if not importlib.util.find_spec(library):
        pytest.skip(f"not installed: {library}")
    cell = cell.removeprefix(_PICTURES)
    with notebook(PRELUDE, f"import multiprocessing, {library}\n{_PICTURES}", cell) as kernel:
        kernel.run(f"def look():\n    return {expression}\nexpected = look()")
        if name in REFUSED:
            kernel.run("""
                with mp.Pool(1) as pool:
                    error = error_of(pool.apply, look)
                assert type(error) is mpnb.TransferError and "held" in str(error)
            """)
            return
        kernel.run("""
            with mp.Pool(1) as pool:
                assert (found := pool.apply(look)) == expected, (found, expected)
        """)
        assert not findings(kernel)
