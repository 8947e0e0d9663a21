"""Each audit as a description in files and flags, for the command line and for suites."""

from dpaudit.audit.cli.jobs.averaging import AveragingJob
from dpaudit.audit.cli.jobs.job import Job
from dpaudit.audit.cli.jobs.mechanism import MechanismJob
from dpaudit.audit.cli.jobs.model import ModelJob
from dpaudit.audit.cli.jobs.reconstruct import ReconstructJob
from dpaudit.audit.cli.jobs.release import ReleaseJob
from dpaudit.audit.cli.jobs.scores import ScoresJob
from dpaudit.audit.cli.jobs.synthetic import SyntheticJob
from dpaudit.audit.cli.jobs.training import TrainingJob

JOBS: dict[str, type[Job]] = {
    "release": ReleaseJob,
    "mechanism": MechanismJob,
    "training": TrainingJob,
    "model": ModelJob,
    "scores": ScoresJob,
    "averaging": AveragingJob,
    "reconstruct": ReconstructJob,
    "synthetic": SyntheticJob,
}
