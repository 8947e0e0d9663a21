"""Reads what `torch.save` wrote, without running any code from it."""

import warnings
from pathlib import Path
from typing import IO, Any

from dpaudit.audit.core.errors import InputError

# Before this release, a crafted file can run code even under `weights_only` (CVE-2026-24747).
_SAFE_TORCH = "2.10"


def require_safe_torch() -> None:
    """The requirement in the package's metadata does not bind whoever downgrades later."""
    import torch
    from torch.torch_version import TorchVersion

    if TorchVersion(torch.__version__) < _SAFE_TORCH:
        raise InputError(
            f"Under torch {torch.__version__}, a file of weights can run code as it loads. "
            f"Upgrade: pip install 'torch>={_SAFE_TORCH}'."
        )


def load_weights(source: Path | IO[bytes]) -> Any:
    """Raises `pickle.UnpicklingError` where the file holds more than tensors and plain data."""
    import torch

    require_safe_torch()
    with warnings.catch_warnings(action="ignore"):
        return torch.load(source, map_location="cpu", weights_only=True)
