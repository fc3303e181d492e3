"""Waits for descriptors. `select.select` refuses those past 1,023, which a viewer of many nodes has."""

import select
from collections.abc import Collection


def readable(descriptors: Collection[int], timeout_s: float | None = None) -> list[int]:
    return ready(descriptors, (), timeout_s)[0]


def ready(
    reads: Collection[int], writes: Collection[int], timeout_s: float | None = None
) -> tuple[list[int], list[int]]:
    """Returns those that can be read, and those that can be written. One that has hung up is in both."""
    poll = select.poll()
    for descriptor in {*reads, *writes}:
        poll.register(
            descriptor, select.POLLIN * (descriptor in reads) | select.POLLOUT * (descriptor in writes)
        )
    events = dict(poll.poll(None if timeout_s is None else max(timeout_s, 0) * 1000))
    return (
        [descriptor for descriptor in reads if events.get(descriptor, 0) & ~select.POLLOUT],
        [descriptor for descriptor in writes if events.get(descriptor, 0) & ~select.POLLIN],
    )
