"""What a backend is: something that runs named passes over a bucket."""

from collections.abc import Callable
from typing import Any, NamedTuple

# launch(bucket, pass name, blocks). It reads bucket.args and the table last sent, and never waits.
Launch = Callable[[Any, str, int], None]


class Backend(NamedTuple):
    name: str
    bind: Callable[[Any], Launch]  # called once per bucket; the result must not keep it alive


class Unavailable(Exception):
    """A backend cannot run on a device. The message says why."""
