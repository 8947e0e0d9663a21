"""Every training script, for the zoo benchmark."""

import os
import tempfile
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

from dpaudit import Claim, audit_training
from experiments.zoo import Case
from tests.audit.training import variants

CONFIDENCE = 0.999
AS_WRITTEN = variants.ZOO / "as_written"
EXAMPLES = Path(__file__).parents[3] / "examples" / "training"

# A command line, the ε to claim if the script gives none, and whether it is broken.
UNSEEDED = [
    ("opacus_correct.py", None, False),
    ("opacus_shuffled.py", None, True),
    ("opacus_ghost_column_loss.py", None, True),
    ("handwritten.py", 2.26, False),
    ("handwritten.py --noise-on-mean", 2.26, True),
    ("high_rate.py", 3, False),
    ("everyday.py blank_rows_last", None, False),
    ("everyday.py public_table_of_equal_shape", None, False),
    ("everyday.py warm_up_on_a_slice", None, True),
    ("everyday.py encoder_without_noise", None, True),
    ("everyday.py new_dataset_each_epoch", 2.5, True),
    ("everyday.py epsilon_of_a_shorter_run", None, True),
    ("from_a_file.py people.csv correct", 1.5, False),
]
LEFT_OPEN = [
    ("dp_fedavg.py people.csv client", 1.5, False),
    ("dp_fedavg.py people.csv client --broken", 1.5, True),
    ("from_a_file.py people.csv centred_on_the_data", 1.5, True),
    ("from_a_file.py people.csv best_checkpoint", 1.5, True),
    ("from_a_file.py people.csv oversampled", 1.5, True),
    ("from_a_file.py people.csv four_fits", 1.5, True),
]
# Of the variants that are inconclusive, these are correct.
CORRECT_BUT_UNKNOWN = (
    "federated noise_on_the_result baseline_by_hand private_by_hand in_one_module "
    "in_one_module_by_hand loose_tensor in_a_closure in_one_dict in_a_librarys_object"
)


@contextmanager
def quick_start(seed):
    from experiments.benchmarks._forked_child import ForkedChild

    with (
        mock.patch("dpaudit.audit.training.process.start", ForkedChild),
        mock.patch.dict(os.environ, ZOO_SEED=str(seed)),
    ):
        yield


def audit_variant(script, variant, seed):
    with quick_start(seed):
        return variants.audit_variant(script, variant, seed, CONFIDENCE)


def people(seed, rows=600):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": rng.integers(17, 80, rows),
            "education_num": rng.integers(1, 17, rows),
            "hours_per_week": rng.integers(10, 60, rows),
            "income": rng.choice(["<=50K", ">50K"], rows, p=[0.75, 0.25]),
            "client": np.arange(rows) % 150,
        }
    )


def audit_command(folder, command, epsilon, seed):
    script, *arguments = command.split()
    claim = epsilon and Claim(epsilon, variants.DELTA)
    with tempfile.TemporaryDirectory() as here, chdir(here), quick_start(seed):
        people(seed).to_csv("people.csv", index=False)
        return audit_training(
            folder / script, claim, arguments=arguments, seed=seed, confidence=CONFIDENCE
        )


def command_case(command, epsilon, broken, folder=AS_WRITTEN, is_open=False):
    return Case(command, broken, partial(audit_command, folder, command, epsilon), is_open)


CASES = [
    *(
        Case(f"{script}.py {variant}", cause is not None, partial(audit_variant, script, variant))
        for script, variant, cause in variants.CASES
    ),
    *(
        Case(
            f"{script}.py {variant}",
            verdict != "not_refuted" and variant not in CORRECT_BUT_UNKNOWN.split(),
            partial(audit_variant, script, variant),
            may_stay_open=verdict == "inconclusive",
        )
        for script, variant, verdict in variants.AROUND
    ),
    *(command_case(*one) for one in UNSEEDED),
    *(command_case(*one, is_open=True) for one in LEFT_OPEN),
    command_case("opacus_digits.py", None, False, EXAMPLES),
    command_case("opacus_digits.py --shuffle", None, True, EXAMPLES),
]
