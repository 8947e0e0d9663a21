"""The demo's training script: Opacus on handwritten digits. `--shuffle` is the bug."""

import sys
import warnings

import opacus
import torch
from sklearn.datasets import load_digits


def train(*, shuffle: bool) -> float:
    """Returns the ε that Opacus reports, which is the same with the bug as without."""
    pixels, labels = load_digits(return_X_y=True)
    records = torch.utils.data.TensorDataset(
        torch.tensor(pixels / 16).float(), torch.tensor(labels)
    )
    network = torch.nn.Linear(64, 10)
    engine = opacus.PrivacyEngine()
    network, optimizer, batches = engine.make_private(
        module=network,
        optimizer=torch.optim.SGD(network.parameters(), lr=1.0),
        data_loader=torch.utils.data.DataLoader(records, batch_size=60, shuffle=True),
        noise_multiplier=1.1,
        max_grad_norm=1.0,
        poisson_sampling=not shuffle,
    )
    loss = torch.nn.CrossEntropyLoss()
    for _ in range(3):
        for images, digits in batches:
            loss(network(images), digits).backward()
            optimizer.step()
            optimizer.zero_grad()
    return float(engine.get_epsilon(delta=1e-5))


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    print(f"The script reports ε = {train(shuffle='--shuffle' in sys.argv):.2f}")
