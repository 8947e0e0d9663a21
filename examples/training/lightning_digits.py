"""DP-SGD with Opacus inside a Lightning loop. It needs the `frameworks` extra."""

import lightning
import torch
from opacus import PrivacyEngine
from opacus.data_loader import DPDataLoader
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self, loader):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
        self.loader = loader
        self.engine = PrivacyEngine()

    def configure_optimizers(self):
        _, optimizer, _ = self.engine.make_private(
            module=self.net,
            optimizer=torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.5),
            data_loader=self.loader,
            noise_multiplier=1.2,
            max_grad_norm=1.0,
        )
        return optimizer

    def train_dataloader(self):
        return DPDataLoader.from_data_loader(self.loader)

    def training_step(self, batch, index):
        x, y = batch
        loss = nn.functional.cross_entropy(self.net(x), y)
        self.log("loss", loss, on_epoch=True)
        return loss


def main():
    digits = load_digits()
    images = torch.tensor(digits.data / 16, dtype=torch.float32)
    data = TensorDataset(images, torch.tensor(digits.target))
    model = Classifier(DataLoader(data, batch_size=64))
    trainer = lightning.Trainer(
        max_epochs=3, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(model)
    print(f"epsilon = {model.engine.get_epsilon(1e-5):.2f}")


if __name__ == "__main__":
    main()
