"""Starts the audit's child process by forking this one, which has already imported torch."""

import multiprocessing
import os
import subprocess

import opacus  # noqa: F401
import torch._dynamo  # The first optimizer would import it.

from dpaudit.audit.training import child, examination, session  # noqa: F401


class ForkedChild:
    """As much of `subprocess.Popen` as the audit uses."""

    def __init__(self, request, role, lifeline, **options):
        self._process = multiprocessing.get_context("fork").Process(
            target=self._main, args=(request, role)
        )
        self._process.start()
        self.pid = self._process.pid

    @staticmethod
    def _main(request, role):
        os.setsid()
        torch.seed()  # As in a new process, whatever an earlier test seeded.
        os.dup2(2, 1)
        child.main(request.scratch, role, "-1")

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("child", timeout)

    def send_signal(self, number):
        os.kill(self.pid, number)
