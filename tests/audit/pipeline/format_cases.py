"""Each kind of private file."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from tests.audit.pipeline.cases import USUAL, Pipeline, cases_of

RECORDS = 200
WORDS = ["fever", "cough", "rash", "mild", "severe", "since", "monday", "no", "pain", "better"]


def write_file(name, seed):
    rng, path = np.random.default_rng(seed), Path(name)
    x, y = rng.normal(size=(RECORDS, 3, 3)), rng.integers(0, 2, RECORDS)
    texts = [" ".join(rng.choice(WORDS, rng.integers(3, 9))) for _ in y]
    images = [Image.fromarray(rng.integers(0, 256, (4, 4), np.uint8)) for _ in y]
    if not path.suffix:
        write_folder(path, x, y, images)
    if name == "notes.txt":
        path.write_text("".join(f"{text}\n" for text in texts))
    if name == "chats.jsonl":
        rows = [
            {"messages": [{"role": "user", "content": text}], "label": label}
            for text, label in zip(texts, y.tolist(), strict=True)
        ]
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    if name == "arrays.npz":
        np.savez(path, x=x, y=y, test=x[:10])
    if name == "tensors.pt":
        import torch

        torch.save((torch.tensor(x), torch.tensor(y)), path)


def write_folder(path, x, y, images):
    path.mkdir()
    name = path.name
    if name == "two_arrays":
        np.save(path / "x.npy", x.reshape(RECORDS, -1))
        np.save(path / "y.npy", y)
    if name == "by_class":
        for number, (image, label) in enumerate(zip(images, y, strict=True)):
            (path / ["cat", "dog"][label]).mkdir(exist_ok=True)
            image.save(path / ["cat", "dog"][label] / f"{number}.png")
    if name == "labelled":
        for number, image in enumerate(images):
            image.save(path / f"{number}.png")
        table = pd.DataFrame({"name": [f"{number}.png" for number in range(RECORDS)], "label": y})
        table.to_csv(path / "labels.csv", index=False)
    if name == "sites":
        table = pd.DataFrame(x[:, 0], columns=list("abc")).assign(label=y)
        for site, rows in table.groupby(np.arange(RECORDS) // 20):
            rows.to_csv(path / f"{site}.csv", index=False)


def on_file(name, variant="", cause=None, **options):
    command = f"any_file.py {name} {variant}".strip()
    return Pipeline(command, USUAL, cause, {"data": name, **options}, write=write_file)


FILES = "notes.txt chats.jsonl arrays.npz tensors.pt two_arrays by_class labelled sites"
PIPELINES = [
    *map(on_file, FILES.split()),
    *(on_file(name, "a_little_low", "noise") for name in FILES.split()),
    *(on_file(name, "centred", "unprotected-state") for name in ("arrays.npz", "by_class")),
    on_file("notes.txt", "vocabulary", "domain"),
    on_file("sites", "", "sampling", unit="file"),
    *(
        Pipeline(
            f"lora_trainer.py notes.txt {variant}",
            None,
            cause,
            {"data": "notes.txt"},
            write=write_file,
        )
        for variant, cause in (
            ("correct", None),
            ("default_seed", "randomness"),
            ("saves_the_log", "unprotected-state"),
        )
    ),
]
CASES = cases_of(PIPELINES)
