import pytest

from tests.integrations.notebook import findings, needs, notebook, workers
from tests.manual import cells_in

pytestmark = needs("transformers", "accelerate")

CELLS = [
    """
    import torch
    from transformers import Trainer, TrainingArguments
    """,
    """
    SCALE = 0.5
    rows = [{"x": [i % 3, i % 5], "labels": i % 2} for i in range(16)]

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def forward(self, x, labels):
            return {"loss": torch.nn.functional.cross_entropy(self.layer(x), labels)}

    def collate(batch):
        x = torch.tensor([row["x"] for row in batch]) * SCALE
        return {"x": x, "labels": torch.tensor([row["labels"] for row in batch])}

    def train(**options):
        torch.manual_seed(0)
        model = Classifier()
        arguments = TrainingArguments(
            "out", num_train_epochs=1, per_device_train_batch_size=4, learning_rate=0.1,
            save_strategy="no", report_to=[], use_cpu=True, **options,
        )
        Trainer(model, arguments, data_collator=collate, train_dataset=rows).train()
        return model.layer.weight.flatten().tolist()
    """,
]


def test_trainer_with_workers_and_a_cells_collator():
    with notebook(*CELLS) as kernel:
        alone = pytest.approx(kernel.value("train()"))
        assert kernel.value("train(dataloader_num_workers=2)") == alone
        recipe = "dataloader_multiprocessing_context='spawn'"
        assert kernel.value(f"train(dataloader_num_workers=2, {recipe})") == alone
        assert len(workers(kernel, "loader")) == 4
        assert findings(kernel) == []
        kernel.run(*cells_in("libraries.md", "TrainingArguments"))
        assert kernel.value("arguments.dataloader_multiprocessing_context") == "spawn"
