"""Runs a detector over generated columns through the public API, and collects every result row."""

import numpy as np
import pandas as pd

import streamkm

#: Midnight UTC on a Monday, as a Unix time.
START_TIME = 1_767_571_200
INTERVAL_SECONDS = 300
RECORDS_PER_DAY = 86_400 // INTERVAL_SECONDS


def make_noise(count, seed=0):
    """Return `count` standard normal values."""
    return np.random.default_rng(seed).normal(size=count)


class Replay:
    """The results of `streamkm.run` over `columns`, with a `CentroidDetector` that is built from `options`.

    `columns` is a dict of columns, a matrix whose columns are named a, b, c..., or the values of one feature, x.
    `times` holds the event times. True spaces the records `INTERVAL_SECONDS` apart, and None gives no event time.
    """

    def __init__(self, columns, times=True, **options):
        if not isinstance(columns, dict):
            columns = {"x": columns} if columns.ndim == 1 else dict(zip("abcdefgh", columns.T, strict=False))
        frame = pd.DataFrame(columns)
        if times is not None:
            frame["t"] = START_TIME + INTERVAL_SECONDS * np.arange(len(frame)) if times is True else times
            options["time"] = "t"
        output_rows = []
        self.alerts = {}
        self.incidents = []
        self.detector = streamkm.run(
            frame.to_dict("records"),
            streamkm.CentroidDetector(**options),
            features=[name for name in columns if name != options.get("key")],
            output=output_rows.append,
            alerts=lambda alert: self.alerts.update({alert["id"]: alert}),
            incidents=self.incidents.append,
        )
        self.output = pd.DataFrame(output_rows)
        self.is_alert = self.output["anomaly"].to_numpy()
        self.scores = self.output["score"].to_numpy()

    def get_incident_rows(self, kind):
        return [row for row in self.incidents if row["kind"] == kind]

    def get_openings(self, kind=None, start=0):
        """Return the rows that open an incident at record `start` or later, of any kind if `kind` is None."""
        openings = [row for row in self.incidents if row["state"] == "open" and row["id"] >= start]
        return [row for row in openings if kind in (None, row["kind"])]
