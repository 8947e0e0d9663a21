"""What the caller asks of the process that runs the script. Nothing here imports NumPy or torch."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Request:
    """One audit. The two processes talk through files in `scratch`."""

    script: Path
    arguments: tuple[str, ...]
    epsilon: float | None
    delta: float | None
    confidence: float
    seed: int
    secret_seed: bool
    max_steps: int | None
    fork: bool
    folder: Path
    """Where the script starts, whatever it later makes its working folder."""
    environment: dict[str, str]
    scratch: Path

    @property
    def progress_file(self) -> Path:
        return self.scratch / "progress"

    @property
    def result_file(self) -> Path:
        return self.scratch / "result"

    @property
    def status_file(self) -> Path:
        return self.scratch / "status"

    @property
    def order_file(self) -> Path:
        return self.scratch / "order"

    @property
    def answer_file(self) -> Path:
        return self.scratch / "answer"
