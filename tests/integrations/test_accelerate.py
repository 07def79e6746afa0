import pytest

from tests.integrations.notebook import findings, needs, notebook
from tests.manual import cells_in

pytestmark = needs("accelerate")

CELLS = [
    """
    import torch
    from accelerate import Accelerator
    import mpnb
    """,
    """
    torch.manual_seed(0)
    rows = torch.utils.data.TensorDataset(torch.randn(16, 2), torch.randn(16, 1))

    def train(batch_size, **options):
        accelerator = Accelerator(**options)
        torch.manual_seed(1)
        layer = torch.nn.Linear(2, 1)
        model, optimizer, loader = accelerator.prepare(
            layer, torch.optim.SGD(layer.parameters(), 0.1),
            torch.utils.data.DataLoader(rows, batch_size),
        )
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward((model(x) - y).square().mean())
            optimizer.step()
        return accelerator.num_processes, layer.weight.flatten().tolist()
    """,
]


def test_two_ranks_reach_the_weights_of_one_process():
    with notebook(*CELLS) as kernel:
        alone = pytest.approx(kernel.value("train(8, cpu=True)")[1], rel=1e-5)
        assert kernel.value("mpnb.launch(lambda: train(4, cpu=True), nprocs=2)") == [(2, alone)] * 2
        if not kernel.value("torch.accelerator.is_available()"):
            assert kernel.value("mpnb.launch(train, 4, nprocs=2)") == [(2, alone)] * 2
            kernel.run(*cells_in("libraries.md", "Accelerator"))
            assert kernel.value("ranks") == [0, 1]
        assert findings(kernel) == []
