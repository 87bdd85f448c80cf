"""Reading a detector's properties does not copy its key table."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from streamkm import CentroidDetector


@pytest.mark.parametrize("name", ["incidents", "events", "groups"])
def test_getter_memory_is_independent_of_key_count(rng, name):
    peak_bytes = []
    for key_count in 100, 50_000:
        detector = CentroidDetector(key="card")
        frame = pd.DataFrame({"card": np.arange(50_000) % key_count, "amount": rng.normal(50, 5, 50_000)})
        detector.learn_many(frame)
        for card in range(5):
            detector.learn_one({"card": card, "amount": 50.0})
        getattr(detector, name)  # the first call may compile kernels
        tracemalloc.start()
        getattr(detector, name)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < peak_bytes[0] + 1_000_000
