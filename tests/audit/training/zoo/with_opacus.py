"""One Opacus loop over float inputs, right in some variants and wrong in others."""

import copy

import torch
from common import BATCH, CLASSES, DEVICE, VARIANT, data, inputs, labels, network, on
from opacus import PrivacyEngine
from opacus.schedulers import ExponentialGradClip, ExponentialNoise
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

EPOCHS, DELTA = 3, 1e-5
model = network(*[nn.Dropout(0.3)] * on("adam_dropout_frozen_ema"))
TYPE = torch.bfloat16 if on("bfloat16", "bfloat16_low_noise") else torch.float32
model.to(TYPE)
head = nn.Linear(CLASSES, CLASSES) if on("extra_head") else nn.Identity()
norm = nn.BatchNorm1d(inputs.shape[1], affine=False) if on("batch_norm") else nn.Identity()
model[0].bias.requires_grad_(not on("adam_dropout_frozen_ema"))
average = copy.deepcopy(model) if on("adam_dropout_frozen_ema") else None
head_optimizer = torch.optim.SGD(head.parameters(), lr=0.1) if on("extra_head") else None

if on("public_pretraining"):
    plain = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in DataLoader(Subset(data, range(100)), batch_size=20, shuffle=True):
        plain.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        plain.step()
    data = Subset(data, range(100, 400))
if on("oversampled"):
    data = TensorDataset(*(torch.cat([column, column[labels == 0]]) for column in data.tensors))
if on("duplicated"):
    data = ConcatDataset([data, Subset(data, range(200))])

size = {"empty_batches": 1, "full_batch": len(data)}
original = DataLoader(
    Subset(data, range(16)) if on("empty_batches") else data,
    batch_size=next((n for variant, n in size.items() if on(variant)), BATCH),
    shuffle=True,
    num_workers=2 * on("workers_and_evaluation"),
)
criterion = nn.CrossEntropyLoss()
if on("class_weighted_mean"):
    criterion = nn.CrossEntropyLoss(torch.tensor([10.0] + [1.0] * (CLASSES - 1)))
inner = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-3)
if on("adam_dropout_frozen_ema"):
    inner = torch.optim.AdamW(model.parameters(), lr=0.01)
options = {"module": model, "optimizer": inner, "data_loader": original, "max_grad_norm": 1.0}
if on("ghost", "autocast_ghost"):
    options |= {"grad_sample_mode": "ghost", "criterion": criterion}
if on("per_layer"):
    options |= {"clipping": "per_layer", "max_grad_norm": [0.8, 0.2, 0.5, 0.3]}
if on("schedules"):
    options |= {"noise_generator": torch.Generator().manual_seed(1)}
if on("adaptive"):
    options |= {
        "clipping": "adaptive",
        "target_unclipped_quantile": 0.5,
        "clipbound_learning_rate": 0.2,
        "max_clipbound": 100.0,
        "min_clipbound": 0.01,
        "unclipped_num_std": 0.65,
    }

engine = PrivacyEngine(accountant="gdp" if on("gdp_accountant") else "rdp")
if on("with_epsilon", "more_epochs"):
    target = {"target_epsilon": 3.0, "target_delta": DELTA, "epochs": 1 if on("more_epochs") else 3}
    private = engine.make_private_with_epsilon(**options, **target)
else:
    private = engine.make_private(
        **options, noise_multiplier=1.2, poisson_sampling=not on("shuffled")
    )
model, optimizer, loader = private[0], private[1], private[-1]
criterion = private[2] if on("ghost", "autocast_ghost") else criterion
loader = original if on("original_loader") else loader
schedulers = []
if on("schedules"):
    schedulers = [ExponentialNoise(optimizer, gamma=0.8), ExponentialGradClip(optimizer, gamma=0.6)]
if on("detached_accountant"):
    optimizer.attach_step_hook(lambda optimizer: None)


def scale_noise(factor):
    def add_noise():
        optimizer.noise_multiplier *= factor
        type(optimizer).add_noise(optimizer)
        optimizer.noise_multiplier /= factor

    optimizer.add_noise = add_noise


public = torch.randn(50, inputs.shape[1], generator=torch.Generator()), labels[:50].flip(0)


def plain_step(x, y):
    optimizer.zero_grad()
    model.disable_hooks()
    nn.functional.cross_entropy(model(x), y).backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    model.enable_hooks()


def train_on(x, y):
    x, y = x.to(DEVICE, TYPE), y.to(DEVICE)
    if on("standardised_batch"):
        x = (x - x.mean(dim=0)) / (x.std(dim=0) + 1e-3)
    if on("expanded_records"):
        x, y = torch.cat([x, x * 0.9]), torch.cat([y, y])
    if on("augmented"):
        x = x + 0.05 * torch.randn_like(x)
    optimizer.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=VARIANT.startswith("autocast")):
        loss = criterion(head(model(norm(x))), y)
    loss.backward()
    if on("skipped_by_gradient") and model._module[0].weight.grad.norm() > 5:
        optimizer.zero_grad()
        return
    optimizer.step()
    if on("rate_from_loss", "rate_from_noisy_gradient"):
        size = loss.item() if on("rate_from_loss") else model._module[0].weight.grad.norm().item()
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + size)
    if on("bias_recentred"):
        model._module[-1].bias.data += 0.01 * nn.functional.one_hot(y, CLASSES).sum(0)
    if on("public_steps_between", "plain_step_on_augmented_batch"):
        plain_step(*(public if on("public_steps_between") else (x + 0.05, y)))
    if head_optimizer is not None:
        head_optimizer.step()
        head_optimizer.zero_grad()
    if average is not None:
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.1)


def one_epoch():
    if on("memory_manager"):
        with BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=16, optimizer=optimizer
        ) as physical:
            for x, y in physical:
                train_on(x, y)
        return
    for x, y in stored or loader:
        for _ in range(2 if on("two_steps_a_batch") else 1):
            train_on(x, y)


stored = list(loader) if on("stored_batches") else None
for epoch in range(EPOCHS):
    if on("low_noise", "autocast_low_noise", "bfloat16_low_noise"):
        scale_noise(0.9)
    if on("late_low_noise") and epoch == 2:
        scale_noise(0.5)
    if on("reseeded_each_epoch"):
        torch.manual_seed(7)
    if on("new_engine_each_epoch"):
        engine = PrivacyEngine(accountant="rdp")
        optimizer.attach_step_hook(engine.accountant.get_optimizer_hook_fn(1 / len(original)))
    if on("epsilon_read_early", "workers_and_evaluation"):
        epsilon = engine.get_epsilon(DELTA) if epoch < 2 else epsilon  # noqa: F821
    one_epoch()
    for scheduler in schedulers:
        scheduler.step()
    if on("workers_and_evaluation"):
        with torch.no_grad():
            right = sum((model(x).argmax(1) == y).sum() for x, y in DataLoader(data, 100))
            seen = sum(len(x) for x, _ in loader)
        print(right / len(labels), seen)

if on("last_step_on_public", "last_step_on_private"):
    plain_step(*(public if on("last_step_on_public") else (inputs.clone(), labels)))
if on("epsilon_read_early"):
    print(f"epsilon = {epsilon:.2f}")
