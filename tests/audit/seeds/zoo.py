"""Noisy counts, each as the code that runs on import and the expression of its noise."""

import numpy as np

HEADER = "import os, random, secrets, time\nimport numpy as np\nimport pandas as pd\n"
AGES = np.arange(20.0, 60.0)

FIXED = {
    "module": ("rng = np.random.default_rng(42)", "rng.laplace()"),
    "global": ("np.random.seed(0)", "np.random.laplace()"),
    "python": ("random.seed('a')", "random.expovariate(1) - random.expovariate(1)"),
    "long seed": ("rng = np.random.default_rng(3**80)", "rng.laplace()"),
    "each call": ("", "np.random.default_rng(7).laplace()"),
    "first call": (
        "kept = {}\ndef rng():\n    if not kept: kept[0] = np.random.default_rng(5)\n"
        "    return kept[0]",
        "rng().laplace()",
    ),
    "cached, beside fresh noise": (
        "import functools\nrng = functools.cache(lambda: np.random.default_rng(5))",
        "np.array([rng().laplace(scale=2), np.random.laplace(scale=2)])",
    ),
    "drawn in advance": ("pool = iter(np.random.default_rng(7).laplace(size=9999))", "next(pool)"),
    "beside fresh dither": (
        "rng = np.random.default_rng(42)",
        "rng.laplace() + np.random.uniform(0, 0.01)",
    ),
}
HARMLESS = {
    "no seed": ("rng = np.random.default_rng()", "rng.laplace()"),
    "secret": ("rng = np.random.default_rng(secrets.randbits(32))", "rng.laplace()"),
    "clock": ("np.random.seed(int(time.time()))", "np.random.laplace()"),
    "fresh, drawn in advance": ("pool = iter(np.random.laplace(size=9999))", "next(pool)"),
    "seeded data": ("np.random.seed(0); rng = np.random.default_rng()", "rng.laplace()"),
    "seeded dither": ("fixed = np.random.default_rng(0)", "np.random.laplace() + fixed.random()"),
    "seeded after whole noise": (
        "def noise():\n    drawn = np.random.geometric(0.63) - np.random.geometric(0.63)\n"
        "    np.random.seed(0)\n    dither = np.random.random()\n    np.random.seed()\n"
        "    return drawn + dither",
        "noise()",
    ),
}


def source(setup, noise):
    return f"{HEADER}{setup}\ndef f(x):\n    return len(x) + {noise}\n"
