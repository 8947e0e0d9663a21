"""Curves, conversions, composition, calibration and interval bounds. Pure numerics."""

from dpaudit.theory.calibration import Calibration, NoiseCalibration, calibrate, calibrate_dpsgd
from dpaudit.theory.closed_forms import gdp, laplace
from dpaudit.theory.composition import CompositionBounds, compare_composition, compose
from dpaudit.theory.curve import Curve
from dpaudit.theory.errors import ParameterError
from dpaudit.theory.events import from_event, from_pld
from dpaudit.theory.lower_bound import dpsgd_epsilon_lower
from dpaudit.theory.mechanisms import discrete_gaussian, randomized_response, subsample
from dpaudit.theory.polygon import approximate_dp
from dpaudit.theory.renyi import rdp, zcdp
from dpaudit.theory.saving import epsilon_route
from dpaudit.theory.sgd import dpsgd, dpsgd_schedule

__all__ = [
    "Calibration",
    "CompositionBounds",
    "Curve",
    "NoiseCalibration",
    "ParameterError",
    "approximate_dp",
    "calibrate",
    "calibrate_dpsgd",
    "compare_composition",
    "compose",
    "discrete_gaussian",
    "dpsgd",
    "dpsgd_epsilon_lower",
    "dpsgd_schedule",
    "epsilon_route",
    "from_event",
    "from_pld",
    "gdp",
    "laplace",
    "randomized_response",
    "rdp",
    "subsample",
    "zcdp",
]
