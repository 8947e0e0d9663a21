"""`dpaudit training`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dpaudit.audit.cli.jobs import flags
from dpaudit.audit.cli.jobs.job import Audit, Inputs, Job


@dataclass(frozen=True, kw_only=True)
class TrainingJob(Job):
    """Find what makes the ε of an unedited training script untrue.

    With --data, all that the script does with that file is tested, in any framework.
    Without --epsilon, the claim is what the script's Opacus accountant reports.
    Without --delta, δ is the one that the script gives Opacus.
    """

    script: Annotated[str | None, Argument(help="A Python script or a Jupyter notebook.")] = None
    arguments: Annotated[
        list[str] | None, Argument(metavar="[-- ARGS]", help="The script's own arguments.")
    ] = None
    module: Annotated[
        str | None, Option("--module", "-m", help="Run this as `python -m` would.")
    ] = None
    processes: Annotated[
        int | None, Option(metavar="N", help="Start the script N times, as torchrun does.")
    ] = None
    data: Annotated[
        Path | None, Option(metavar="FILE", help="The private file or folder that it reads.")
    ] = None
    unit: flags.Unit = None
    output: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Only this is released; - is standard output. May repeat."),
    ] = None
    public: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="Weights that no private record went into. May repeat."),
    ] = None
    secret_size: Annotated[
        bool, Option("--secret-size", help="The claim also hides how many records there are.")
    ] = False
    max_steps: Annotated[
        int | None, Option("--max-steps", metavar="N", help="Stop the script after N steps.")
    ] = None
    no_fork: Annotated[
        bool, Option("--no-fork", help="Probe by running the script again, as on a GPU.")
    ] = False

    def audit(self, inputs: Inputs) -> Audit:
        from dpaudit.audit.training import audit

        script, arguments, claim = self.script, self.arguments or [], self.claim(unit=self.unit)
        if self.module and script is not None:  # The first word after `--` was taken for it.
            arguments = [script, *arguments]
            script = None
        audit.checked_script(*audit.with_torchrun(script, self.module, (), self.processes)[:2])
        audit.checked_options(claim, self.delta, self.max_steps)
        audit.checked_data(self.data, self.unit, self.output or (), self.secret_size)
        return partial(
            audit.audit_training,
            script,
            claim,
            module=self.module,
            arguments=arguments,
            processes=self.processes,
            data=self.data,
            outputs=self.output or (),
            public=self.public or (),
            secret_size=self.secret_size,
            unit=self.unit,
            delta=self.delta,
            max_steps=self.max_steps,
            fork=not self.no_fork,
        )
