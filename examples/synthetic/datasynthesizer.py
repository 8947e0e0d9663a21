"""DataSynthesizer's modes, as generators to audit. Each claims ε = 1."""

import json
import tempfile
from pathlib import Path

from DataSynthesizer.DataDescriber import DataDescriber
from DataSynthesizer.DataGenerator import DataGenerator

CATEGORIES = {"sex": ["female", "male"], "region": ["north", "south", "east", "west", "islands"]}


def _synthesize(table, epsilon, seeds=({}, {}), categories=None, mode="independent"):
    with tempfile.TemporaryDirectory() as folder:
        real, model, domain = (str(Path(folder, name)) for name in ("real", "model", "domain"))
        table.to_csv(real, index=False)
        Path(domain).write_text(json.dumps(categories or {}))
        describer = DataDescriber()
        getattr(describer, f"describe_dataset_in_{mode}_attribute_mode")(
            real,
            epsilon=epsilon,
            attribute_to_is_categorical={c: table[c].dtype.kind not in "iuf" for c in table},
            attribute_to_is_candidate_key=dict.fromkeys(table.columns, False),
            categorical_attribute_domain_file=domain,
            **seeds[0],
        )
        describer.save_dataset_description_to_file(model)
        generator = DataGenerator()
        if mode == "independent":
            generator.generate_dataset_in_independent_mode(200, model, **seeds[1])
        else:
            generator.generate_dataset_in_correlated_attribute_mode(200, model, **seeds[1])
    return generator.synthetic_dataset


def _fresh_seeds(rng):
    return [{"seed": int(seed)} for seed in rng.integers(2**32, size=2)]


def with_defaults(table, epsilon=1.0):
    """The library's own default seed, and the domain that it infers."""
    return _synthesize(table, epsilon)


def with_fresh_seeds(table, rng, epsilon=1.0):
    """New seeds at each fit."""
    return _synthesize(table, epsilon, _fresh_seeds(rng))


def with_public_categories(table, rng, epsilon=1.0):
    """New seeds, and the categories of sex and region given in advance."""
    return _synthesize(table, epsilon, _fresh_seeds(rng), CATEGORIES)


def correlated(table, rng, epsilon=1.0):
    """A Bayesian network, with new seeds and given categories."""
    return _synthesize(table, epsilon, _fresh_seeds(rng), CATEGORIES, "correlated")
