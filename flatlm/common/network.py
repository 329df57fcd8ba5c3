"""The retry policy for all network access: which failures are retried, and how long to wait."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import httpx2
import requests
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import parse_ratelimit_headers

from flatlm.common.console import warn
from flatlm.common.errors import UnreachableError, first_line

Result = TypeVar("Result")

TIMEOUT = 15.0  # seconds without a byte, after which a connection has stalled
TRIES = 5
FIRST_WAIT = 0.5  # seconds; it doubles with each failure
LONGEST_WAIT = 300.0  # the hub's rate limits reset every five minutes


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def response_of(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in causes(error))
    return next((response for response in responses if response is not None), None)


def is_transient(error: BaseException) -> bool:
    """Return True if a retry may help: the server was busy or the connection failed. A wrong name or login is final."""
    if (response := response_of(error)) is not None:
        return response.status_code in (408, 429) or response.status_code >= 500
    *_, first = causes(error)
    broken = (ConnectionError, TimeoutError, requests.RequestException, httpx2.TransportError)
    return any(isinstance(cause, broken) for cause in causes(error)) and not isinstance(first, OfflineModeIsEnabled)


def pause(error: BaseException, failures: int) -> float:
    """Return the seconds to wait after a failure: what the server asks for, or else exponential backoff."""
    backoff = min(FIRST_WAIT * 2 ** min(failures - 1, 20), 60)
    if (response := response_of(error)) is None:
        return backoff if failures >= TRIES else backoff / 5  # fail fast on a machine with no network
    if (asked := response.headers.get("Retry-After", "")).isdigit():
        return min(float(asked), LONGEST_WAIT)
    limit = parse_ratelimit_headers(response.headers)
    return min(limit.reset_in_seconds, LONGEST_WAIT) if limit and not limit.remaining else backoff


def retried(
    call: Callable[[], Result], what: str, tries: int = TRIES, minutes: float = 0, stop: threading.Event | None = None
) -> Result:
    """Return `call()`, making up to `tries` attempts if it fails transiently. Setting `stop` ends the retries.

    For the first `minutes`, data that cannot be reached is retried without limit, whatever the server says.
    """
    deadline, failures = time.monotonic() + 60 * minutes, 0
    while True:
        try:
            return call()
        except Exception as error:
            failures += 1
            may_wait = isinstance(error, ConnectionError | UnreachableError) and time.monotonic() < deadline
            was_retried = isinstance(error, UnreachableError)  # by an inner call of this function
            if not may_wait and (failures >= tries or was_retried or not is_transient(error)):
                raise
            seconds = pause(error, failures)
            warn(f"{what}: {first_line(error)}; trying again in {seconds:.2g} s")
            if (stop or threading.Event()).wait(seconds):
                raise


def limit_stalls(request: Any) -> None:
    """Give a request a timeout. huggingface_hub's API calls have none, and most take no argument for one."""
    limits = request.extensions["timeout"]
    request.extensions["timeout"] = {phase: limit or 2 * TIMEOUT for phase, limit in limits.items()}
