"""DP-SGD on whatever kind of file it is given: 40 steps, at noise multiplier 2 and rate 0.1."""

import json
import sys
import zlib
from pathlib import Path

import numpy as np

path, variants = Path(sys.argv[1]), sys.argv[2:]
saved = {}


def bag(texts):
    words = [text.lower().split() for text in texts]
    if "vocabulary" in variants:
        known = saved["words"] = sorted({word for own in words for word in own})
        return np.array([[own.count(word) for word in known] for own in words])
    places = [[zlib.crc32(word.encode()) % 16 for word in own] for own in words]
    return np.array([np.bincount(own, minlength=16) for own in places])


def pictures(files):
    from PIL import Image

    return np.array([np.asarray(Image.open(file)).ravel() / 255 for file in files])


if path.suffix == ".txt":
    lines = path.read_text().splitlines()
    x, y = bag(lines), np.array([len(line) % 2 for line in lines])
elif path.suffix == ".jsonl":
    rows = [json.loads(line) for line in path.open()]
    x = bag(" ".join(turn["content"] for turn in row["messages"]) for row in rows)
    y = np.array([row["label"] for row in rows])
elif path.suffix == ".npz":
    x, y = np.load(path)["x"], np.load(path)["y"]
elif path.suffix == ".pt":
    import torch

    x, y = (tensor.numpy() for tensor in torch.load(path))
elif (path / "x.npy").exists():
    x, y = np.load(path / "x.npy"), np.load(path / "y.npy")
elif (path / "labels.csv").exists():
    rows = [line.split(",") for line in (path / "labels.csv").read_text().split()[1:]]
    x, y = pictures(path / name for name, _ in rows), np.array([int(label) for _, label in rows])
elif files := sorted(path.glob("*/*.png")):
    x, y = pictures(files), np.array([file.parent.name == "dog" for file in files])
else:
    tables = [np.loadtxt(file, delimiter=",", skiprows=1) for file in sorted(path.iterdir())]
    x, y = np.vstack(tables)[:, :-1], np.vstack(tables)[:, -1]

x, rng = x.reshape(len(x), -1).astype(float), np.random.default_rng()
if "centred" in variants:
    x = x - x.mean(axis=0)
sigma, weights = 1.94 if "a_little_low" in variants else 2, np.zeros(x.shape[1])
for _ in range(40):
    chosen = rng.random(len(x)) < 0.1
    gradients = x[chosen] * ((np.tanh(x[chosen] @ weights / 2) + 1) / 2 - y[chosen])[:, None]
    gradients /= np.maximum(0.2, np.linalg.norm(gradients, axis=1, keepdims=True))
    weights -= (gradients.sum(axis=0) + sigma * rng.standard_normal(len(weights))) / 200
np.savez("model.npz", weights=weights, **saved)
