"""Each audit as a description in files and flags, for the command line and for suites."""

from dpaudit.audit.jobs.averaging import AveragingJob
from dpaudit.audit.jobs.job import Job
from dpaudit.audit.jobs.mechanism import MechanismJob
from dpaudit.audit.jobs.model import ModelJob
from dpaudit.audit.jobs.reconstruct import ReconstructJob
from dpaudit.audit.jobs.scores import ScoresJob
from dpaudit.audit.jobs.synthetic import SyntheticJob
from dpaudit.audit.jobs.training import TrainingJob

JOBS: dict[str, type[Job]] = {
    "mechanism": MechanismJob,
    "training": TrainingJob,
    "model": ModelJob,
    "scores": ScoresJob,
    "averaging": AveragingJob,
    "reconstruct": ReconstructJob,
    "synthetic": SyntheticJob,
}
