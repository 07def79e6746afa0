import pytest

from tests.integrations.notebook import findings, needs, notebook, workers
from tests.manual import cells_in

pytestmark = needs("lightning")

CELLS = [
    """
    import lightning as L
    import torch
    import mpnb
    """,
    """
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, i):
            return torch.tensor([i % 3, i % 5]).float(), torch.tensor([i % 2]).float()

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return (self.layer(batch[0]) - batch[1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def train(devices=1, num_workers=0):
        torch.manual_seed(0)
        model = Model()
        loader = torch.utils.data.DataLoader(Rows(), 16 // devices, num_workers=num_workers)
        L.Trainer(
            accelerator="cpu", devices=devices, strategy="ddp" if devices > 1 else "auto",
            max_epochs=2, logger=False, enable_checkpointing=False,
        ).fit(model, loader)
        return model.layer.weight.flatten().tolist()
    """,
]


def test_loader_workers_and_ddp():
    with notebook(*CELLS) as kernel:
        alone = pytest.approx(kernel.value("train()"), rel=1e-5)
        assert kernel.value("train(num_workers=2)") == alone
        assert len(workers(kernel, "loader")) == 4
        assert kernel.value("mpnb.launch(train, 2, nprocs=2)") == [alone, alone]
        assert findings(kernel) == []
        kernel.run("loader = torch.utils.data.DataLoader(Rows(), 8)")
        kernel.run(*cells_in("libraries.md", "L.Trainer"))
        assert kernel.value("list(weights)") == ["layer.weight", "layer.bias"]
