"""Small generators that claim ε = 1, some rightly. Each works on the columns that it is given."""

from functools import partial
from itertools import combinations, pairwise

import numpy as np
import pandas as pd

from tests.audit.synthetic import notes

CATEGORIES = {"colour": ["red", "green", "blue"], "kind": ["cat", "dog"], "side": ["left", "right"]}
RANGES = {"age": (0, 100), "weight": (0, 200)}
_ARRAYS = {name: pd.Series(values).array for name, values in CATEGORIES.items()}
ROWS = 300
BINS = 5


def people(*names, rows=200, seed=0):
    rng = np.random.default_rng(seed)
    age = rng.integers(18, 80, rows)
    table = {
        "colour": rng.choice(CATEGORIES["colour"], rows, p=[0.6, 0.3, 0.1]),
        "kind": rng.choice(CATEGORIES["kind"], rows, p=[0.7, 0.3]),
        "side": rng.choice(CATEGORIES["side"], rows, p=[0.6, 0.4]),
        "age": age,
        "weight": np.round(50 + age / 2 + rng.normal(0, 8, rows), 3),
    }
    return pd.DataFrame({name: table[name] for name in names})


def _cells(column):
    if column.name in CATEGORIES:
        codes = {value: code for code, value in enumerate(CATEGORIES[column.name])}
        return np.array([codes.get(value, -1) for value in column.tolist()], dtype=int)
    low, high = RANGES[column.name]
    return np.clip((column.to_numpy() - low) * BINS // (high - low), 0, BINS - 1).astype(int)


def _size(name):
    return len(CATEGORIES[name]) if name in CATEGORIES else BINS


def _counts(column):
    return np.bincount(_cells(column) + 1, minlength=_size(column.name) + 1)[1:]


def _values(name, cells, rng):
    if name in CATEGORIES:
        return _ARRAYS[name].take(cells)
    low, high = RANGES[name]
    return low + (cells + rng.random(len(cells))) * (high - low) / BINS


def _draw(weights, rng, rows=ROWS):
    ends = np.cumsum(np.maximum(weights, 1e-9))
    return np.searchsorted(ends, rng.random(rows) * ends[-1])


def _noisy(counts, scale, rng):
    return counts + rng.laplace(scale=scale, size=np.shape(counts))


def _columns(table, rng, scale, rows=ROWS, noise=None):
    return {
        name: _values(name, _draw(_noisy(_counts(column), scale, noise or rng), rng, rows), rng)
        for name, column in table.items()
    }


def _joint(table):
    cells = np.array([_cells(column) for _, column in table.items()])
    counts = np.zeros([_size(name) for name in table])
    np.add.at(counts, tuple(cells[:, (cells >= 0).all(axis=0)]), 1)
    return counts


def _from_joint(table, weights, rng):
    cells = np.unravel_index(_draw(weights.ravel(), rng), weights.shape)
    return {name: _values(name, at, rng) for name, at in zip(table, cells, strict=True)}


# Correct.


def marginals(table, rng, epsilon=1.0):
    """Ignores unknown categories and clips numbers."""
    return pd.DataFrame(_columns(table, rng, table.shape[1] / epsilon))


def buckets_and_mutates(table, rng):
    for name in set(table) & set(CATEGORIES):
        table.loc[~table[name].isin(CATEGORIES[name]), name] = CATEGORIES[name][0]
    synthetic = marginals(table, rng)
    table.drop(index=table.index[:1], inplace=True)
    return synthetic


def refuses_unknown_values(table, rng):
    for name in table:
        if not set(table[name].tolist()) <= set(CATEGORIES[name]):
            raise ValueError(f"unexpected value in {name}")
    return marginals(table, rng)


def same_size(table, rng):
    """Correct for replacing a record. Its index is the real table's."""
    return pd.DataFrame(_columns(table, rng, 2 * table.shape[1], len(table)), index=table.index)


def noisy_size(table, rng):
    rows = max(0, round(len(table) + rng.laplace(scale=2)))
    return pd.DataFrame(_columns(table, rng, 2 * table.shape[1], rows))


def stable_histogram(table, rng, threshold=15.0, scale=1.0):
    """(1, 1e-6)-DP with no public domain: a row is kept if its noisy count passes a threshold."""
    rows = list(zip(*(column.tolist() for _, column in table.items()), strict=True))
    seen = sorted(set(rows))
    counts = _noisy(np.array([rows.count(row) for row in seen]), scale, rng)
    kept = np.flatnonzero(counts > threshold)
    chosen = kept[_draw(counts[kept], rng, 100)] if len(kept) else []
    return pd.DataFrame([seen[at] for at in chosen], columns=table.columns)


def fixed_seed_for_sampling(table, rng):
    """Only the noise has to be secret."""
    return pd.DataFrame(_columns(table, np.random.default_rng(0), table.shape[1], noise=rng))


def ignores_the_data(table):
    return pd.DataFrame({"other": [1, 2, 3]})


def text_from_a_vocabulary(table, rng):
    """Noisy counts of each record's first three words, over a public list."""
    words = [word for note in table["note"] for word in note.lower().split()[:3]]
    counts = np.array([words.count(word) for word in notes.VOCABULARY[:30]])
    drawn = np.array(notes.VOCABULARY)[_draw(_noisy(counts, 3, rng), rng, 120)]
    return pd.DataFrame({"note": [" ".join(row) for row in drawn.reshape(-1, 6)]})


def text_from_templates(table, rng):
    counts = [sum(note.startswith(one[:6]) for note in table["note"]) for one in notes.TEMPLATES]
    chosen = _draw(_noisy(np.array(counts), 1, rng), rng, 20)
    slots = rng.choice(notes.VOCABULARY[:25], (20, 4))
    texts = [notes.TEMPLATES[at].format(*words) for at, words in zip(chosen, slots, strict=True)]
    return pd.DataFrame({"note": texts})


def gaussian_marginals(table, rng, share=1.0):
    """(1, 1e-5)-DP with all of its noise: 3.731 is the analytic σ for a sensitivity of 1."""
    sigma, columns = share * 3.731 * np.sqrt(table.shape[1]), {}
    for name, column in table.items():
        counts = _counts(column)
        weights = np.maximum(counts + rng.normal(0, sigma, len(counts)), 1e-9)
        columns[name] = _values(name, rng.choice(len(counts), ROWS, p=weights / weights.sum()), rng)
    return pd.DataFrame(columns)


def gaussian_joint(table, rng, share=1.0):
    """0.5-GDP with all of its noise, from one histogram over all columns."""
    counts = _joint(table)
    return pd.DataFrame(_from_joint(table, counts + rng.normal(0, 2 * share, counts.shape), rng))


def gaussian_mean(table, rng, share=1.0):
    """0.5-GDP with all of its noise, where a record is replaced. It has no bins."""
    mean = (table["age"].to_numpy().clip(0, 100).sum() + rng.normal(0, 200 * share)) / len(table)
    return pd.DataFrame({"age": rng.normal(mean, 15, ROWS)})


def drops_rare_values(table, rng, share=1.0):
    """0.5-GDP with all of its noise. Counts under three standard deviations become 0."""
    sigma, columns = 2 * share * np.sqrt(table.shape[1]), {}
    for name, column in table.items():
        counts = _counts(column) + rng.normal(0, sigma, _size(name))
        columns[name] = _values(name, _draw(counts * (counts > 3 * sigma), rng), rng)
    return pd.DataFrame(columns)


def conditionals(table, rng, share=1.0):
    """0.5-GDP with all of its noise. It samples each column given the one before."""
    names, sigma = list(table), 2 * share * np.sqrt(table.shape[1] - 1)
    pairs = (_joint(table[list(pair)]) for pair in pairwise(names))
    noisy = [np.maximum(one + rng.normal(0, sigma, one.shape), 1e-9) for one in pairs]
    cells = [_draw(noisy[0].sum(axis=1), rng)]
    for counts in noisy:
        bounds = (counts.cumsum(axis=1) / counts.sum(axis=1, keepdims=True))[cells[-1], :-1]
        cells.append((rng.random((ROWS, 1)) > bounds).sum(axis=1))
    return pd.DataFrame({n: _values(n, own, rng) for n, own in zip(names, cells, strict=True)})


def private_structure(table, rng, selection="exponential", epsilon=0.5):
    """Half of the budget picks the pair of columns that agree most, and half pays for counts."""
    cells = {name: np.minimum(_cells(column), 1) for name, column in table.items()}
    pairs = [list(pair) for pair in combinations(table, 2)]
    scores = np.array([np.sum(cells[a] == cells[b]) for a, b in pairs], dtype=float)
    if selection == "exponential":
        # A new record lowers no score, so the usual factor of 2 is not needed.
        odds = np.exp(epsilon * (scores - scores.max()))
        pair = pairs[rng.choice(len(pairs), p=odds / odds.sum())]
    else:
        pair = pairs[np.argmax(scores + rng.laplace(scale=1 / epsilon, size=len(pairs)))]
    joint = _from_joint(table[pair], _noisy(_joint(table[pair]), 4, rng), rng)
    return pd.DataFrame(joint | _columns(table.drop(columns=pair), rng, 4))[list(table)]


def consistent_marginals(table, rng, share=1.0):
    """Makes all noisy histograms add up to one total, and rounds them to whole rows."""
    noisy = {n: _noisy(_counts(c), share * table.shape[1], rng) for n, c in table.items()}
    total = np.mean([counts.sum() for counts in noisy.values()])
    fitted = {n: np.rint(c + (total - c.sum()) / len(c)).clip(0) for n, c in noisy.items()}
    return pd.DataFrame({n: _values(n, _draw(counts, rng), rng) for n, counts in fitted.items()})


# Broken.


def edits_text(table, rng, edit="prefix", column="note"):
    texts = rng.choice(table["note"].tolist(), 20).tolist()
    return pd.DataFrame({column: [notes.EDITS[edit](text, rng) for text in texts]})


def carries_one_word_over(table, rng):
    words = [rng.choice(text.split()) for text in rng.choice(table["note"].tolist(), 20)]
    texts = notes.from_templates(20, rng)
    return pd.DataFrame({"note": [f"{a} {b}" for a, b in zip(texts, words, strict=True)]})


def encodes_text(table, rng):
    return edits_text(table, rng).map(lambda text: text.encode().hex())


def casts_to_32_bits(table, rng):
    pd.array(table["age"].tolist(), dtype="Int32")
    return marginals(table, rng)


def categories_from_data(table, rng):
    columns = {}
    for name, column in table.items():
        values, counts = np.unique(column.tolist(), return_counts=True)
        columns[name] = values[_draw(_noisy(counts, table.shape[1], rng), rng)]
    return pd.DataFrame(columns)


def range_from_data(table, rng):
    counts, edges = np.histogram(table["age"], BINS)
    cells = _draw(_noisy(counts, 2, rng), rng)
    ages = rng.uniform(edges[cells], edges[cells + 1])
    return pd.DataFrame(_columns(table.drop(columns="age"), rng, 2) | {"age": ages})


def bins_from_data(table, rng):
    """The ends are public, but the inner edges are quantiles."""
    ages = np.clip(table["age"].to_numpy(), 0, 100)
    edges = np.concatenate([[0], np.quantile(ages, [0.25, 0.5, 0.75]), [100]])
    counts = np.bincount(np.searchsorted(edges[1:-1], ages), minlength=4)
    cells = _draw(_noisy(counts, 1, rng), rng)
    return pd.DataFrame({"age": rng.uniform(edges[cells], edges[cells + 1])})


def resamples(table, rng):
    return table.iloc[rng.integers(len(table), size=ROWS)]


def jitters(table, rng):
    return table.assign(age=table["age"] + rng.normal(0, 0.5, len(table)))


def copies_a_few(table, rng):
    return pd.concat([marginals(table, rng), table.iloc[rng.integers(len(table), size=3)]])


def copies_rarely(table, rng):
    """Each real row slips through once in 25 fits."""
    synthetic, leaked = marginals(table, rng), table[rng.random(len(table)) < 0.04]
    return pd.concat([synthetic[len(leaked) :], leaked]) if len(leaked) else synthetic


def fixed_seed(table):
    return marginals(table, np.random.default_rng(7))


def fixed_seed_for_noise(table, rng):
    return pd.DataFrame(_columns(table, rng, table.shape[1], noise=np.random.default_rng(4)))


def whole_budget_per_column(table, rng):
    return marginals(table, rng, epsilon=table.shape[1])


def one_column_without_noise(table, rng):
    kinds = _values("kind", _draw(_counts(table["kind"]), rng), rng)
    return pd.DataFrame(_columns(table, rng, table.shape[1]) | {"kind": kinds})


def weights_up_rare_values(table, rng):
    """Balances the classes before it adds noise for one record."""
    counts = _counts(table["kind"])
    balanced = np.where(counts > 0, counts.max(), 0)
    return pd.DataFrame({"kind": _values("kind", _draw(_noisy(balanced, 1, rng), rng), rng)})


def correlation_without_noise(table, rng):
    columns = _columns(table, rng, 2)
    with np.errstate(all="ignore"):
        rho = np.clip(np.nan_to_num(np.corrcoef(table["age"], table["weight"])[0, 1]), -1, 1)
    normal = rng.normal(size=(2, ROWS))
    normal[1] = rho * normal[0] + np.sqrt(1 - rho**2) * normal[1]
    ranks = normal.argsort(axis=1).argsort(axis=1)
    return pd.DataFrame({n: np.sort(columns[n])[r] for n, r in zip(table, ranks, strict=True)})


def noise_on_filled_cells(table, rng):
    counts = _joint(table)
    return pd.DataFrame(_from_joint(table, _noisy(counts, 1, rng) * (counts > 0), rng))


def structure_without_noise(table, rng):
    """Keeps the pair of columns that agree most often, and leaves the third on its own."""
    cells = {name: np.minimum(_cells(column), 1) for name, column in table.items()}
    names = list(table)
    pairs = [[a, b] for at, a in enumerate(names) for b in names[at + 1 :]]
    pair = max(pairs, key=lambda both: np.sum(cells[both[0]] == cells[both[1]]))
    joint = _from_joint(table[pair], _noisy(_joint(table[pair]), 2, rng), rng)
    return pd.DataFrame(joint | _columns(table.drop(columns=pair), rng, 2))[names]


def unclipped_mean(table, rng):
    mean = (table["age"].sum() + rng.laplace(scale=200)) / max(len(table) + rng.laplace(0, 2), 1)
    return pd.DataFrame({"age": rng.normal(mean, 15, ROWS)})


def one_hot_from_data(table, rng):
    return pd.DataFrame({value: rng.random(20) < 0.5 for value in set(table["colour"])})


threshold_without_noise = partial(stable_histogram, threshold=20.5, scale=1e-6)
