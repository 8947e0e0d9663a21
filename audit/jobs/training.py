"""`dpaudit training`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dpaudit.audit.claim import Claim
from dpaudit.audit.jobs.job import Job, Run


@dataclass(frozen=True, kw_only=True)
class TrainingJob(Job):
    """Find what makes the ε of an unedited PyTorch DP-SGD script untrue.

    Without --epsilon, the claim is what the script's Opacus accountant reports.
    Without --delta, δ is the one that the script gives Opacus.
    """

    script: Annotated[Path, Argument(help="The training script.")]
    args: Annotated[
        list[str] | None, Argument(metavar="[-- ARGS]", help="The script's own arguments.")
    ] = None
    max_steps: Annotated[
        int | None, Option("--max-steps", metavar="N", help="Stop the script after N steps.")
    ] = None
    no_fork: Annotated[
        bool, Option("--no-fork", help="Probe by running the script again, as on a GPU.")
    ] = False

    def prepare(self) -> Run:
        from dpaudit.audit.training.script import audit_training, checked_options, checked_script

        script = checked_script(self.script)
        claim = None if self.epsilon is None else Claim(self.epsilon, self.delta or 0.0)
        checked_options(claim, self.delta, self.max_steps)
        return lambda progress: audit_training(
            script,
            claim,
            arguments=self.args or (),
            delta=self.delta,
            max_steps=self.max_steps,
            fork=not self.no_fork,
            confidence=self.confidence,
            seed=self.seed,
            workers=self.workers,
            scheduler=self.scheduler,
            progress=progress,
        )
