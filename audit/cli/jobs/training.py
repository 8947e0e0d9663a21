"""`dpaudit training`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dpaudit.audit.cli.jobs.job import Audit, Inputs, Job


@dataclass(frozen=True, kw_only=True)
class TrainingJob(Job):
    """Find what makes the ε of an unedited PyTorch DP-SGD script untrue.

    Without --epsilon, the claim is what the script's Opacus accountant reports.
    Without --delta, δ is the one that the script gives Opacus.
    """

    script: Annotated[Path, Argument(help="The training script.")]
    arguments: Annotated[
        list[str] | None, Argument(metavar="[-- ARGS]", help="The script's own arguments.")
    ] = None
    max_steps: Annotated[
        int | None, Option("--max-steps", metavar="N", help="Stop the script after N steps.")
    ] = None
    no_fork: Annotated[
        bool, Option("--no-fork", help="Probe by running the script again, as on a GPU.")
    ] = False

    def audit(self, inputs: Inputs) -> Audit:
        from dpaudit.audit.training.audit import audit_training, checked_options, checked_script

        script, claim = checked_script(self.script), self.claim()
        checked_options(claim, self.delta, self.max_steps)
        return partial(
            audit_training,
            script,
            claim,
            arguments=self.arguments or (),
            delta=self.delta,
            max_steps=self.max_steps,
            fork=not self.no_fork,
        )
