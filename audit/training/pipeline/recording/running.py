"""Runs the script once under a recorder, in a copy of its folder. The process is then spent."""

import os
import pickle
import random
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.audit.runtime.script.script import STANDARD_OUTPUT, Script, Stage
from dpaudit.audit.training.pipeline.recording import flower, numpy_draws, recorder
from dpaudit.audit.training.pipeline.recording.accounts import AccountListener
from dpaudit.audit.training.pipeline.recording.children import ScriptProcesses
from dpaudit.audit.training.pipeline.recording.dataflow import Follower
from dpaudit.audit.training.pipeline.recording.log import Ending
from dpaudit.audit.training.pipeline.recording.merging import merge_recordings
from dpaudit.audit.training.pipeline.recording.plan import RunPlan
from dpaudit.audit.training.pipeline.recording.saved import fingerprint, saved_values
from dpaudit.audit.training.pipeline.recording.shared_results import SharedResults
from dpaudit.audit.training.watch.files import note_files_read
from dpaudit.audit.training.watch.hooks import after_import, cancel_actions, users_line

_ADAPTED = ("diffprivlib", "opendp", "pydp")
_SECONDS_IN_A_YEAR = 31_536_000


def record_run(script: Script, content: Any, plan: RunPlan, folder: Path) -> None:
    """`content` is that of the private file. The recording goes to `folder`."""
    own, modules = recorder.Recorder(plan, folder), set(sys.modules)
    ending, accounts = own.ending, AccountListener(own, SharedResults(folder.parent / "epsilons"))
    system, entropies = np.random.PCG64(), [plan.entropy]

    def seed(entropy: int, fresh: bool) -> None:
        """A fork keeps the state of NumPy's and torch's generators."""
        random.seed(entropy)
        system.state = np.random.PCG64(entropy).state
        if fresh:
            entropies.append(entropy)
            np.random.seed(entropy % 2**32)
            if torch := sys.modules.get("torch"):
                torch.default_generator.manual_seed(entropy)

    seed(plan.entropy, True)
    numpy_draws.install()
    after_import("torch", lambda: _install_torch(entropies[-1], own, folder))
    after_import("flwr.simulation", lambda: flower.install(own))
    compiled = SharedResults(folder.parent / "compiled")
    after_import("jax", lambda: _install_jax(compiled))
    for library in _ADAPTED:
        after_import(library, partial(_install_adapter, own, library))
    read: dict[str, int] = {}

    def start(stage: Stage) -> None:
        note_files_read(read)
        _overhear(ending, accounts.note_printing)
        recorder.begin(own)
        if plan.followed is not None:
            files = [f"{script.root}{path}" for path in plan.followed]
            follower = Follower(lambda: (own.sums.count, len(ending.tosses)), files)
            ending.dataflow = follower.flow
            sys.settrace(follower.entered)
        ScriptProcesses(own, folder, seed, finish).run(stage)

    def finish(place: Path) -> None:
        sys.settrace(None)
        recorder.end()
        cancel_actions()
        own.finish()
        ending.read = {path.removeprefix(str(script.root)): time for path, time in read.items()}
        ending.modules = [name for name in sys.modules if name not in modules]
        if not own.process or ending.ranks.leads or (own.sums.count and not ending.ranks.rank):
            accounts.finish()
        (place / "ending").write_bytes(pickle.dumps(ending))

    clock = script.clock_start + plan.entropy % _SECONDS_IN_A_YEAR
    script = replace(script, clock_start=clock, entropy=system)
    try:
        run = script.run(content, start)
    except BaseException:
        ending.failure = None if ending.stopped else traceback.format_exc()
        run = None
    sys.settrace(None)
    recorder.end()
    cancel_actions()
    if run is not None:
        ending.written, ending.opened_data = run.paths, run.opened_data
        for name in run.files.keys() - {STANDARD_OUTPUT}:
            ending.outputs.update(saved_values(run.reader.read(name, run.files.pop(name)), (name,)))
    finish(folder)
    merge_recordings(folder, plan)


def main(folder: str) -> None:
    """In a fresh interpreter, which finds its orders in the recording's folder."""
    record_run(*pickle.loads(Path(folder, "orders").read_bytes()), Path(folder))  # type: ignore[call-arg]
    os._exit(0)


def _install_torch(entropy: int, own: recorder.Recorder, folder: Path) -> None:
    from dpaudit.audit.training.pipeline.recording import collectives, torch_draws

    torch_draws.install(entropy)
    collectives.install(own, folder)


def _install_jax(compiled: SharedResults) -> None:
    from dpaudit.audit.training.pipeline.recording import jax_calls

    jax_calls.install(compiled)


def _install_adapter(own: recorder.Recorder, library: str) -> None:
    from dpaudit.audit.training.pipeline.recording import library_noise

    library_noise.install(own, library)


def _overhear(ending: Ending, printing: Callable[[], object]) -> None:
    write: Callable[[str], int] = sys.stdout.write

    def noted(text: str) -> int:
        printing()
        line = users_line()
        ending.printed[line] = fingerprint((ending.printed.get(line), text))
        return write(text)

    with suppress(AttributeError):
        setattr(sys.stdout, "write", noted)  # noqa: B010
