"""Requests from `streamkm trust` and `streamkm mark` to the writer of a state directory. Each is a file in it."""

import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from streamkm.checkpoint.files import write_atomically
from streamkm.errors import InputError
from streamkm.pipeline.job import Job

#: A response that has not been fetched is deleted after this many seconds.
_RESPONSE_RETENTION_SECONDS = 3600
_OUTCOMES = {
    "confirmed": "alert {} is now marked as a real anomaly",
    "dismissed": "alert {} is now marked as false",
    "repeated": "alert {} had that verdict already",
    "replaced": "the verdict on alert {} is replaced",
    "unknown": "alert {} is not among those that are kept; its verdict will count only if it comes",
}


class Request(msgspec.Struct):
    action: Literal["trust", "undo", "confirm", "dismiss"]
    subject: str
    """The id of a group or of an alert."""


class Response(msgspec.Struct):
    done: bool
    text: str


def submit_request(directory: Path, request: Request) -> Path:
    """Write `request` to `directory`, and return the path at which its response will appear."""
    path = directory / f"request-{time.time_ns():020}-{uuid.uuid4().hex}"
    write_atomically(path, msgspec.json.encode(request))
    return _get_response_path(path)


def _get_response_path(request: Path) -> Path:
    return request.with_name(request.name.replace("request", "answer"))


def fetch_response(path: Path) -> Response | None:
    if not path.exists():
        return None
    response = msgspec.json.decode(path.read_bytes(), type=Response)
    path.unlink()
    return response


def serve_requests(directory: Path, job: Job, save: Callable[[], None]) -> list[Response]:
    """Execute the pending requests in order. Responses are written after `save` has made their effects durable."""
    paths = sorted(directory.glob("request-*"))
    if not paths:
        return []
    responses = [_execute_request(path.read_bytes(), job) for path in paths]
    save()
    for response_path in directory.glob("answer-*"):
        if int(response_path.name.split("-")[1]) / 1e9 < time.time() - _RESPONSE_RETENTION_SECONDS:
            response_path.unlink(missing_ok=True)
    for path, response in zip(paths, responses, strict=True):
        write_atomically(_get_response_path(path), msgspec.json.encode(response))
        path.unlink()
    return responses


def _execute_request(content: bytes, job: Job) -> Response:
    try:
        request = msgspec.json.decode(content, type=Request)
        if job.detector is None:
            raise InputError("there is no model yet" if job.model is None else "a clustering job has no alerts")
        if job.statistics.shards:
            raise InputError("this job runs in shards on Spark, which take no verdicts and no trust")
        feedback = job.detector.feedback
        if request.action == "trust":
            feedback.trust(int(request.subject), job.detector.population)
            return Response(True, f"group {request.subject} is now trusted")
        if request.action == "undo":
            feedback.distrust(int(request.subject), job.detector.population)
            return Response(True, f"group {request.subject} is no longer trusted")
        outcome = feedback.label_alert(request.subject, request.action == "confirm")
        return Response(outcome != "unknown", _OUTCOMES[outcome].format(request.subject))
    except (InputError, msgspec.DecodeError) as error:
        return Response(False, str(error))
