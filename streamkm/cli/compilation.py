"""Monitors the JIT compilation of the first run on a machine. Run as a script, it compiles the clustering kernels."""

import contextlib
import logging
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba.core import event

from streamkm import defaults
from streamkm.anomaly.population import PopulationModel
from streamkm.anomaly.step import process_rows
from streamkm.cluster.online.minibatch import MiniBatchKMeans
from streamkm.kernels.jit import UNCACHED_KERNELS
from streamkm.kernels.threads import THREAD_COUNT
from streamkm.schema.records import Records

log = logging.getLogger(__name__)


class _CompileListener(event.Listener):
    """Logs the first compilation, and compiles the clustering kernels in a subprocess.

    The detector's step kernel takes as long to compile as the clustering kernels, so they compile in parallel.
    """

    def __init__(self) -> None:
        self.has_logged = False
        self.worker: subprocess.Popen[bytes] | None = None

    def on_start(self, compile_event: Any) -> None:
        if not self.has_logged:
            cache_note = (
                "set NUMBA_CACHE_DIR to a writable directory to cache the result"
                if UNCACHED_KERNELS
                else "later runs use the cached result"
            )
            log.info("compiling for this machine; %s", cache_note)
        self.has_logged = True
        if _is_step_kernel(compile_event) and THREAD_COUNT > 1 and not UNCACHED_KERNELS:
            null_streams: Any = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
            self.worker = subprocess.Popen([sys.executable, "-P", "-m", __name__], **null_streams)

    def on_end(self, compile_event: Any) -> None:
        if self.worker is not None and _is_step_kernel(compile_event):
            self.worker.wait()


def _is_step_kernel(compile_event: Any) -> bool:
    return compile_event.data["dispatcher"] is process_rows


@contextlib.contextmanager
def monitor_compilation() -> Iterator[None]:
    """Log and parallelize any JIT compilation that occurs within the context."""
    with event.install_listener("numba:compile", _CompileListener()):
        yield


if __name__ == "__main__":
    population = PopulationModel.create(MiniBatchKMeans(defaults.N_CLUSTERS), defaults.SEED, ())
    population.extend_features("ab")
    rng = np.random.default_rng(0)
    while population.record_count < 4096:
        population.recent.append(Records(rng.standard_cauchy((population.remaining_capacity, 2))), 0)
        population.fit_recent() if not population.is_ready else population.close_step()
