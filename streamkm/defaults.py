"""Default values shared by the library and the command line."""

from typing import Final

N_CLUSTERS = 48
HALF_LIFE = 20_000
ALERT_RATE = 0.005
ADOPT_SHARE = 0.3
ADOPT_AFTER: Final = "auto"
SEED = 0
#: A run holds back its results until this many records have arrived.
FIRST_RESULT_RECORD_COUNT = 32
SNAPSHOT_INTERVAL_SECONDS = 10
KEY_MEMORY_BYTES = 10**9
