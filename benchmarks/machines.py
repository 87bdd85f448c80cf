"""The common shapes of `speed`, with all libraries restricted to one thread or to AVX2, in a subprocess each."""

import json
import os
import subprocess
import sys

from benchmarks import speed
from benchmarks.measure import format_speedup_summary

_ENVIRONMENTS = {
    "one thread": dict.fromkeys(["NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"),
    "AVX2": {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
        "OPENBLAS_CORETYPE": "Haswell",
        "FAISS_OPT_LEVEL": "avx2",
    },
}


def benchmark_restricted_cpu():
    yield "held to", "`predict_many`", "`learn_many`", "`kmeans`"
    for name, variables in _ENVIRONMENTS.items():
        speedups_json = subprocess.check_output([sys.executable, "-m", __name__], env=os.environ | variables)
        yield name, *map(format_speedup_summary, json.loads(speedups_json))


TABLES = {"limited": benchmark_restricted_cpu}

if __name__ == "__main__":
    predict_speedups = [
        speed.measure_predict_speedup(speed.generate_predict_rows(d, k), k)[0] for d, k in speed.COMMON_SHAPES
    ]
    learn_speedups = [
        speed.measure_learn_speedups(speed.generate_learn_batches(d, k), k)[0] for d, k in speed.COMMON_SHAPES
    ]
    lloyd_speedups = [
        min(baseline_seconds) / streamkm_seconds
        for _, streamkm_seconds, *baseline_seconds in (
            speed.measure_lloyd_times(*shape) for shape in speed.LLOYD_SHAPES
        )
    ]
    print(json.dumps([predict_speedups, learn_speedups, lloyd_speedups]))
