import pytest

from tests.integrations.notebook import findings, needs, notebook, workers
from tests.manual import cells_in

pytestmark = needs("fastai")

CELLS = [
    """
    from fastai.basics import *
    from fastai.callback.schedule import fit_one_cycle
    from fastai.vision.core import *
    from fastai.vision.data import *
    """,
    """
    BRIGHTNESS = 20

    @patch
    def mirrored(self: Image.Image):
        return self.transpose(Image.Transpose.FLIP_LEFT_RIGHT)

    class Mirror(Transform):
        def encodes(self, image: PILImage):
            return PILImage(image.mirrored())

    def picture(i):
        pixels = np.random.default_rng(i).integers(0, 100, (6, 6, 3)) + BRIGHTNESS * (i % 2)
        return pixels.astype("uint8")

    block = DataBlock(
        blocks=(ImageBlock, CategoryBlock),
        get_x=picture,
        get_y=lambda i: "odd" if i % 2 else "even",
        splitter=IndexSplitter(range(8)),
        item_tfms=Mirror(),
        batch_tfms=Normalize.from_stats([0.5] * 3, [0.2] * 3),
    )
    """,
    """
    def loaders(**options):
        return block.dataloaders(list(range(24)), bs=4, shuffle=False, **options)

    def fit(num_workers):
        set_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(108, 2))
        learner = Learner(loaders(num_workers=num_workers), model)
        learner.fit_one_cycle(1, 0.01)
        return model[1].weight.flatten().tolist()
    """,
]


@pytest.fixture(scope="module")
def kernel():
    with notebook(*CELLS) as started:
        yield started


def test_a_fit_with_workers_matches_one_without(kernel):
    assert kernel.value("fit(2)") == pytest.approx(kernel.value("fit(0)"))
    assert len(workers(kernel, "loader")) == 4
    assert findings(kernel) == []


def test_the_manuals_line(kernel):
    kernel.run("source = list(range(100))")
    kernel.run(*cells_in("libraries.md", "block.dataloaders"))
    assert kernel.value("dls.train.fake_l.num_workers") == 4


def test_a_cell_extends_a_transform_and_replaces_a_method(kernel):
    kernel.run("""
        class Cents(int): ...

        @ToTensor
        def encodes(self, amount: Cents):
            return tensor(amount / 100)

        @patch
        def do_item(self: TfmdDL, index):
            return self._orig_do_item(index) * 2

        loader = TfmdDL([Cents(50), Cents(150)], bs=1, after_item=ToTensor(), num_workers=1)
        amounts = [batch.item() for batch in loader]
        del TfmdDL.do_item
    """)
    assert kernel.value("amounts") == [1.0, 3.0]


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_the_workers_asked_for_are_kept_where_fastai_drops_them(kernel, platform):
    kernel.run(f"""
        import unittest.mock
        with unittest.mock.patch.multiple(
            "fastai.data.load", sys=SimpleNamespace(platform={platform!r}), IN_NOTEBOOK=True
        ):
            asked, default = loaders(num_workers=2), loaders()
            counts = [each.fake_l.num_workers for each in (*asked.loaders, *default.loaders)]
            context = asked.train.fake_l.multiprocessing_context
    """)
    assert kernel.value("counts") == [2, 2, 0, 0]
    assert kernel.value("type(context).__name__ == 'SpawnContext'") == (platform == "darwin")
