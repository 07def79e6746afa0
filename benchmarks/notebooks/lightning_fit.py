"""Lightning trains and validates on an HDF5 file, and seeds the workers of its two loaders."""

# %%
import h5py
import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

with h5py.File("signals.h5", "w") as file:
    file["signals"] = np.random.default_rng(0).normal(size=(4000, 512)).astype("float32")


class Spectra(Dataset):
    def __init__(self, rows):
        self.rows, self.signals = rows, None

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if self.signals is None:
            self.signals = h5py.File("signals.h5")["signals"]
        return torch.fft.rfft(torch.from_numpy(self.signals[self.rows[index]])).abs()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(257, 257)

    def training_step(self, batch):
        return (self.layer(batch) - batch).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


train = DataLoader(Spectra(range(3000)), 32, shuffle=True, num_workers=2)
valid = DataLoader(Spectra(range(3000, 4000)), 32, num_workers=2)


# %%
def step():
    L.seed_everything(0, workers=True, verbose=False)
    trainer = L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(Model(), train, valid)
    return round(trainer.callback_metrics["loss"].item(), 1)
