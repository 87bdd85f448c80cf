"""Spark's Python worker daemon. It preloads the libraries, which each forked worker would otherwise import."""

import sys
from pathlib import Path

# Executors do not inherit the driver's `sys.path`, and the installed streamkm may be another checkout.
ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "connectors")]

import pandas  # noqa: E402, F401
import pyspark.daemon  # noqa: E402

import streamkm.spark  # noqa: E402, F401

if __name__ == "__main__":
    pyspark.daemon.manager()
