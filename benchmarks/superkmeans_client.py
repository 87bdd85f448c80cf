"""Runs SuperKMeans in a subprocess with the older Python that `make bench` installs, since it has no newer build."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

_PYTHON_PATH = Path(__file__).parents[1] / ".venv/peer/bin/python"


class SuperKMeansClient:
    """Sends `rows` to the subprocess once, so that a timed call transfers only its arguments and its result."""

    def __init__(self, rows):
        self._process = subprocess.Popen([_PYTHON_PATH, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._send_request(rows)

    def train(self, k, **settings):
        return self._send_request(("train", k, settings))

    def assign(self, centers):
        return self._send_request(("assign", len(centers), centers))

    def _send_request(self, request):
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()


def _serve_requests():
    from superkmeans import SuperKMeans

    rows = np.array(pickle.load(sys.stdin.buffer))
    response = None
    while True:
        pickle.dump(response, sys.stdout.buffer)
        sys.stdout.flush()
        action, k, argument = pickle.load(sys.stdin.buffer)
        if action == "train":
            response = SuperKMeans(k, rows.shape[1], **argument).train(rows)
        else:
            response = SuperKMeans(k, rows.shape[1], hierarchical=False).assign(rows, argument)


if __name__ == "__main__":
    _serve_requests()
