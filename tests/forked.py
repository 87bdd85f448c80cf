"""Runs the CLI in a child of a fork server that has preloaded the libraries, which saves most of the start-up time."""

import multiprocessing
import os
import signal
import sys

from streamkm.cli import main
from streamkm.pipeline import commit_steps

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "streamkm.cli.run", "numba.np.arraymath", "pandas"])


def _run_cli(arguments, directory, environment, log_path, crash):
    os.chdir(directory)
    os.environ.clear()
    os.environ |= environment
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), sys.stderr.fileno())
    reached_steps = []

    def kill_at_crash_point(step):
        reached_steps.append(step)
        if reached_steps.count(crash[0]) == crash[1]:
            os.kill(os.getpid(), signal.SIGKILL)

    if crash:
        commit_steps.log_step = kill_at_crash_point
    sys.argv[1:] = arguments
    main()


class ForkedProcess:
    """The subset of `subprocess.Popen` that the tests use.

    If `crash` is `(step, count)`, the process kills itself when it reaches that commit step for the `count`-th time.
    """

    def __init__(self, arguments, log_path, crash=None):
        self._process = _CONTEXT.Process(
            target=_run_cli, args=(arguments, os.getcwd(), dict(os.environ), log_path, crash)
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, f"process {self.pid} did not exit within {timeout} s"
        return self.poll()

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
