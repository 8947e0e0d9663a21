"""What an audit with --data costs, beside the script alone."""

import argparse
import itertools
import json
import tempfile
from contextlib import chdir

import numpy as np
import pandas as pd

from experiments.benchmarks.training import EXAMPLES, ROOT, Cost, cost_of

SCRIPTS, PATIENTS = ROOT / "tests" / "audit" / "pipeline" / "scripts", "patients.csv"
TABLE = [EXAMPLES / "from_a_table.py", PATIENTS, "--out", "model.pt"]
BERT = [EXAMPLES / "distilbert.py", "--reviews", "reviews.csv", "--out", "model.pt"]
# The script with its arguments, its private file, and the audit's further flags.
ROWS: dict[str, tuple[list[object], str, list[str]]] = {
    "NumPy": ([SCRIPTS / "any_file.py", "notes.txt"], "notes.txt", ["--epsilon=1.49"]),
    "Opacus, 60 steps": (TABLE, PATIENTS, []),
    "Opacus, 6,000 steps": ([*TABLE, "--epochs", 300], PATIENTS, []),
    "Trainer with LoRA": ([SCRIPTS / "lora_trainer.py", "notes.txt"], "notes.txt", []),
    "DistilBERT": (BERT, "reviews.csv", []),
}


def write_files() -> None:
    pd.read_csv(ROOT / "examples" / "data" / PATIENTS).head(1000).to_csv(PATIENTS, index=False)
    things = ["film", "book", "meal", "hotel", "concert", "lecture", "game", "journey"]
    words = itertools.product(
        things, ["quite", "truly", "rather", "so", "too"], ["dull", "fine", "odd", "good", "bad"]
    )
    texts = [f"The {thing} was {degree} {verdict}." for thing, degree, verdict in words]
    np.savetxt("notes.txt", texts, "%s")
    labels = [int(text.endswith(("fine.", "good."))) for text in texts]
    pd.DataFrame({"text": texts, "label": labels}).to_csv("reviews.csv", index=False)


def cost_afresh(command: list[object]) -> Cost:
    """In a folder of its own, since a script may start from what an earlier run has left."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_files()
        return cost_of(command, weigh_memory=True)


def measure(name: str) -> None:
    (script, *arguments), data, flags = ROWS[name]
    alone = cost_afresh([script, *arguments])
    options = ["--data", data, "--delta=1e-5", "--json", "--seed=1", *flags]
    audit = cost_afresh(["-m", "dpaudit", "training", script, *options, "--", *arguments])
    report = json.loads(audit.output) if audit.output else {"verdict": "failed", "runs": 0}
    print(
        f"{name}: {report['verdict']} in {report['runs']} replays. "
        f"{audit.seconds:.0f} s against {alone.seconds:.1f} s; "
        f"{audit.processor_seconds:.0f} s of CPU against {alone.processor_seconds:.1f} s; "
        f"{audit.megabytes:,.0f} MB against {alone.megabytes:,.0f} MB "
        "(targets: 5 times the time plus 10 s, and 3 times the memory)",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only rows whose names hold one of these")
    parser.add_argument("--quick", action="store_true", help="only the first two rows")
    options = parser.parse_args()
    for name in list(ROWS)[: 2 if options.quick else None]:
        if any(word in name for word in options.words or [""]):
            measure(name)


if __name__ == "__main__":
    main()
