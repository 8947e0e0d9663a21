"""Gives the recorder the noise of diffprivlib, OpenDP and python-dp, through their adapters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from dpaudit.audit.core.location import Location
from dpaudit.audit.trace.adapter import REPLACEMENTS
from dpaudit.audit.trace.tape import CallSite, CallSites, Draw, Levels, Tape, keep_playing, playing
from dpaudit.audit.training.pipeline.recording.log import SiteKind
from dpaudit.audit.training.pipeline.recording.recorder import Recorder, active, digest
from dpaudit.audit.training.watch.hooks import after_import

_ADDED = {"Laplace": SiteKind.LAPLACE, "Gaussian": SiteKind.GAUSSIAN}
# The recorder tells places apart by itself.
_ANYWHERE = CallSite(0, Location("", 0), ())


def install(recorder: Recorder, library: str) -> None:
    """For good, once the script has imported that library."""
    import_module(f"dpaudit.audit.trace.adapters.{library}")
    for (module, name), make in REPLACEMENTS.items():
        if module.partition(".")[0] == library:
            after_import(module, partial(_replace, module, name, make))
    if playing() is None:
        keep_playing(_RecorderTape(recorder))


def _replace(module: str, name: str, make: Callable[[Any], Any]) -> None:
    *path, last = name.split(".")
    home: Any = import_module(module)
    for step in path:
        home = getattr(home, step, None)
    if hasattr(home, last):
        setattr(home, last, make(getattr(home, last)))


class _RecorderTape(Tape):
    """Takes the adapters' draws in the place of a trace."""

    redraws = False

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(CallSites(), Levels(0))
        self._recorder = recorder

    def site(self) -> CallSite | None:
        return _ANYWHERE if active() else None

    @contextmanager
    def paused(self) -> Iterator[None]:
        with super().paused(), self._recorder.paused():
            yield

    def _decide(self, draw: Draw, size: int) -> None:
        """Discrete noise is drawn as continuous noise and rounded, which hides as much."""
        recorder, distribution = self._recorder, draw.distribution
        value = np.full(size, draw.location)
        kind = _ADDED.get(distribution.name.removeprefix("discrete "), SiteKind.OTHER)
        number = recorder.site(kind)
        assert number is not None
        within_bounds, self.within_bounds = self.within_bounds, False
        # A mark comes from a generator that the script gave the library.
        own = digest(self.marks.pop()[1]) if self.marks else recorder.entropy(number)
        generator = np.random.Generator(np.random.PCG64(recorder.key(number, own)))
        draws = generator.normal if kind is SiteKind.GAUSSIAN else generator.laplace
        levels, result = draws(size=size), value
        if kind is SiteKind.OTHER:
            recorder.ending.uncounted.add(recorder.ending.sites[number].line)
            result = distribution.value(levels)
        elif np.any(draw.scale):
            width = distribution.parameters[0] if distribution.whole else 1.0
            noise = levels * width * draw.scale
            recorder.ending.sites[number].within_bounds |= within_bounds
            held, _ = recorder.add(recorder.drew(number, levels), noise, value)
            result = (value if held is None else held) + noise
            result = np.rint(result) if distribution.whole else result
        draw.result = result
