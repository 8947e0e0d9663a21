import os
import signal
import socket
import threading

import numpy as np
import psutil
import pytest

from dpaudit import AuditError, InputError, TargetError
from dpaudit.audit.runtime.runner import open_runner
from dpaudit.audit.runtime.targets import load_target
from tests.audit.runtime.workers.cluster import dask_cluster, wait_until

TARGET = """
import os, random, signal, sys, threading
import numpy as np
from dpaudit.audit.runtime.seeding import reseed

OWN = np.random.default_rng(0)
DRAWN_ON_IMPORT = np.random.default_rng().random()
CANNOT_BE_PICKLED = threading.Lock()
sys.switched_on_by_import = True

def release(rng):
    import offset_beside
    assert sys.switched_on_by_import
    with CANNOT_BE_PICKLED:
        own = OWN.random() + DRAWN_ON_IMPORT + offset_beside.OFFSET
    return rng.random(), random.random(), np.random.random(), own

def task(target, number):
    return (os.getpid(), os.getppid()), target(reseed(target, np.random.SeedSequence(number)))

def die_once(target, task_and_mark):
    number, mark = task_and_mark
    if number == 5 and not os.path.exists(mark):
        open(mark, "w").close()
        if mark.endswith("cluster worker"):
            os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    return task(target, number)
"""
WITH_TORCH = """
import numpy as np, torch
from dpaudit.audit.runtime.seeding import reseed
OWN = torch.Generator().manual_seed(0)
def release():
    return torch.rand(1).item(), torch.rand(1, generator=OWN).item()
def task(target, number):
    reseed(target, np.random.SeedSequence(number))
    return target()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    pytest.importorskip("distributed", reason="the cluster extra is not installed")
    with dask_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


def load(folder, source=TARGET, offset=1):
    (folder / "offset_beside.py").write_text(f"OFFSET = {offset}")
    (folder / "target.py").write_text(source)
    release = load_target(f"{folder / 'target.py'}:release")
    return release, release.__globals__


def results(release, task, tasks=range(12), **where):
    with open_runner(release, **where) as runner:
        return list(runner.map(task, tasks))


def test_one_core_two_and_a_cluster_agree(tmp_path, cluster):
    release, module = load(tmp_path)
    places = ({"workers": 1}, {"workers": 2}, {"scheduler": cluster[0]})
    alone, local, remote = (results(release, module["task"], **where) for where in places)
    assert [v for _, v in alone] == [v for _, v in local] == [v for _, v in remote]
    assert len({value for _, values in alone for value in values}) == 4 * 12
    assert {parent for (_, parent), _ in local} == {os.getpid()}
    assert {parent for (_, parent), _ in remote} <= {worker.pid for worker in cluster[1]}
    wait_until(lambda: not any(psutil.pid_exists(pid) for (pid, _), _ in local + remote), 30)


def test_torchs_generators_agree_too(tmp_path, cluster):
    release, module = load(tmp_path, WITH_TORCH)
    alone = results(release, module["task"], workers=1)
    assert alone == results(release, module["task"], scheduler=cluster[0])
    assert len({value for values in alone for value in values}) == 2 * 12


def test_a_cluster_needs_no_file_and_keeps_no_stale_code(tmp_path, cluster):
    last = []
    for offset in (100, 200):
        release, module = load(tmp_path, offset=offset)
        with open_runner(release, scheduler=cluster[0]) as runner:
            for file in tmp_path.glob("*.py"):
                file.unlink()
            last.append({int(v[-1]) // 100 for _, v in runner.map(module["task"], range(8))})
    assert last == [{1}, {2}]


def test_a_module_that_reads_a_local_file_travels_by_value(tmp_path, cluster):
    (tmp_path / "scale.txt").write_text("7")
    file = str(tmp_path / "scale.txt")
    source = f"SCALE = int(open({file!r}).read())\ndef release(x): return SCALE * x"
    release, _ = load(tmp_path, source)
    (tmp_path / "scale.txt").unlink()
    assert results(release, lambda f, x: f(x), [1, 2], scheduler=cluster[0]) == [7, 14]


def test_a_workers_trouble_is_never_an_output(cluster, capfd):
    def only_here(here):
        assert os.getpid() == here, "not set up"

    with open_runner(os.getpid(), workers=2, check=only_here) as runner:
        assert list(runner.map(lambda here, _: os.getpid() == here, range(3))) == [True] * 3
        assert "not set up" not in runner.notes[0]
        assert "not set up" in capfd.readouterr().err
    with pytest.raises(AuditError, match="not set up"):
        results(os.getpid(), lambda here, _: None, scheduler=cluster[0], check=only_here)


@pytest.mark.parametrize("where", ["local", "cluster"])
def test_a_killed_worker_costs_time_only(tmp_path, where):
    release, module = load(tmp_path)
    tasks = [(number, str(tmp_path / f"{where} worker")) for number in range(12)]
    if where == "local":
        survived = results(release, module["die_once"], tasks, workers=2)
    else:
        pytest.importorskip("distributed", reason="the cluster extra is not installed")
        (tmp_path / "cluster").mkdir()
        with dask_cluster(tmp_path / "cluster") as (address, workers):
            survived = results(release, module["die_once"], tasks, scheduler=address)
            assert sorted(worker.poll() or 0 for worker in workers) == [-signal.SIGKILL, 0]
    assert (tmp_path / f"{where} worker").exists()
    assert [v for _, v in survived] == [v for _, v in results(release, module["task"], workers=1)]


def test_a_target_that_always_kills_its_worker_gives_no_result():
    with pytest.raises(TargetError, match="no verdict"):
        results(None, lambda _, task: os.kill(os.getpid(), signal.SIGKILL), [0], workers=2)


def test_a_crash_is_not_repeated_until_it_goes_away(tmp_path):
    def exit_once(mark, task):
        if not mark.exists():
            mark.touch()
            os._exit(0)

    with pytest.raises(TargetError, match=r"status 0.*no verdict"):
        results(tmp_path / "crashed", exit_once, [0], workers=2)


def test_what_cannot_travel_runs_here():
    with open_runner(threading.Lock(), workers=2) as runner:
        assert list(runner.map(lambda lock, x: 2 * x, [1, 2])) == [2, 4]
        assert "one process" in runner.notes[0]


def test_an_endless_supply_of_tasks_is_read_lazily():
    supply = iter(range(10**9))
    with open_runner(None, workers=1) as runner:
        assert next(runner.map(lambda _, x: np.sqrt(x + 4), supply)) == 2
    assert next(supply) < 10


def test_an_unreachable_scheduler_is_a_clear_error(monkeypatch):
    monkeypatch.setattr("dpaudit.audit.runtime.workers.cluster._SECONDS_TO_CONNECT", 0.5)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="--scheduler"):
            results(None, print, scheduler=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")
