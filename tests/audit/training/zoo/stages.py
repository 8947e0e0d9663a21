"""Private training with other training around it, which may or may not reach the private model."""

import copy
import tempfile

import torch
from common import BATCH, CLASSES, FEATURES, RECORDS, VARIANT, data, inputs, labels, on
from opacus import PrivacyEngine
from opacus.accountants import RDPAccountant
from opacus.data_loader import DPDataLoader
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split


class Rows(Dataset):
    def __init__(self, pairs):
        self.read = list(pairs).__getitem__

    def __len__(self):
        return len(self.read.__self__)

    def __getitem__(self, row):
        return self.read(row)


def network():
    return nn.Sequential(nn.Linear(FEATURES, 8), nn.Tanh(), nn.Linear(8, CLASSES))


def train(forward, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        cross_entropy(forward(x), y).backward()
        optimizer.step()


def plain(model, batches=None, forward=None):
    batches = DataLoader(data, 100) if batches is None else batches
    train(forward or model, torch.optim.SGD(model.parameters(), lr=0.5), batches)
    model.zero_grad()
    return model


def loader(x, y):
    return DataLoader(TensorDataset(x, y), 50, shuffle=True)


model, private, other = network(), data, network()
public = torch.randn(200, FEATURES), torch.randint(CLASSES, (200,))
beside = torch.optim.Adam(other.parameters())
folder = tempfile.TemporaryDirectory()
file = f"{folder.name}/weights.pt"


def extra(x):
    return 0


if on("rescaled_slice"):
    rows = torch.randperm(RECORDS)[:60]
    plain(model, loader(inputs[rows] * torch.rand(FEATURES).add(0.5) + 3, labels[rows]))
if on("own_data_set_class"):
    plain(model, DataLoader(Rows(zip(inputs.flip(0), labels.flip(0), strict=True)), 100))
if on("split_and_reused", "split_apart"):
    first, rest = random_split(data, [100, 300])
    plain(model, DataLoader(first, 50))
    private = rest if on("split_apart") else data
if on("no_loader", "public_with_no_loader"):
    x, y = public if on("public_with_no_loader") else (inputs[:40].clone(), labels[:40])
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        accuracy = (model(inputs).argmax(1) == labels).float().mean()
        train(model, optimizer, [(x, y)])
    model.zero_grad()
if on("no_optimizer_or_loader"):
    for _ in range(3):
        cross_entropy(model(inputs), labels).backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad
        model.zero_grad()
if on("public_rows"):
    plain(model, loader(*public))
if on("public_with_masks"):
    plain(model, loader(*public), lambda x: model(x + torch.randn_like(x)))
if on("head_from_a_checkpoint"):
    torch.save(plain(other).state_dict(), file)
    model[2].load_state_dict({key: torch.load(file)[f"2.{key}"] for key in ("weight", "bias")})
if on("frozen_teacher_in_forward", "public_teacher"):
    extra = plain(other, loader(*public) if on("public_teacher") else None).requires_grad_(False)
if on("hard_labels_of_a_teacher"):
    private = TensorDataset(inputs, plain(other)(inputs).argmax(1))
if on("features_of_an_encoder"):
    encoder = nn.Linear(FEATURES, FEATURES)
    plain(nn.Sequential(encoder, other))
    with torch.no_grad():
        rows = torch.randperm(RECORDS)
        private = TensorDataset(encoder(inputs[rows]).tanh(), labels[rows])
if on("baseline_first", "averaged_afterwards", "saved_together", "saved_apart"):
    plain(other)
if on("baseline_that_stops_early"):
    for _ in range(9):
        if cross_entropy(plain(other, loader(inputs, labels))(inputs), labels) < 0.9:
            break
    model = network()
if on("baseline_then_reset"):
    start = copy.deepcopy(model.state_dict())
    plain(model).load_state_dict(start)
if on("blank_rows_last"):
    inputs[-60:], labels[-60:] = 0, 0
if on("public_table_of_equal_shape"):
    tables = [nn.functional.one_hot(torch.randint(6, (RECORDS, 8))).flatten(1) for _ in range(2)]
    plain(model, loader(tables[0].float(), torch.arange(RECORDS) % CLASSES))
    private = TensorDataset(tables[1].float(), torch.arange(RECORDS) % CLASSES)
if on("curve_accountant"):
    import dpaudit.audit.accounting.accountant  # noqa: F401


def fit(model, sigma):
    engine = PrivacyEngine(accountant="dpaudit" if on("curve_accountant") else "rdp")
    wrapped, optimizer, batches = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=DataLoader(private, 2 * BATCH),
        noise_multiplier=sigma,
        max_grad_norm=1.0,
    )
    for batch in batches:
        if on("baseline_on_the_same_batches"):
            train(other, beside, [batch])
        train(lambda x: wrapped(x) + extra(x), optimizer, [batch])
    for _ in range(2 * on("jittered_each_epoch")):
        rows = torch.randperm(RECORDS)
        jittered = TensorDataset(inputs[rows] + 0.1 * torch.randn_like(inputs), labels[rows])
        train(wrapped, optimizer, DPDataLoader(jittered, sample_rate=0.2))
    wrapped.to_standard_module()


if on("baseline_with_no_noise_multiplier"):
    fit(other, 0.0)
fit(model, 2.0)

if on("epsilon_of_a_shorter_run"):
    plan = RDPAccountant()
    plan.history = [(2.0, 0.2, 1)]
    print(f"epsilon = {plan.get_epsilon(1e-5):.2f}")
if on("epsilon_written_by_hand"):
    print("Trained with ε = 0.5")
if on("second_fit"):
    fit(other, 2.0)
if on("baseline_last"):
    plain(other)
if on("averaged_afterwards"):
    for own, theirs in zip(model.parameters(), other.parameters(), strict=True):
        own.data.lerp_(theirs.data, 0.5)
if on("saved_together"):
    torch.save([model.state_dict(), other.state_dict()], file)
if on("saved_apart"):
    torch.save(model.state_dict(), file)
    torch.save(other.state_dict(), f"{file}.baseline")
if on("head_fitted_afterwards"):
    plain(model[2], loader(inputs[100:], labels[100:]), model)
if VARIANT.startswith("temperature"):
    rows = torch.randperm(RECORDS)[:50]
    x, y = public if on("temperature_on_public") else (inputs[rows], labels[rows])
    with torch.no_grad():
        sum(model(batch).sum() for batch, _ in DataLoader(data, 100))
        logits = model(x)
    temperature = torch.ones(1, requires_grad=True)
    train(lambda z: z / temperature, torch.optim.Adam([temperature]), [(logits, y)] * 3)
    if not on("temperature_not_saved"):
        torch.save({"model": model.state_dict(), "temperature": temperature}, file)
