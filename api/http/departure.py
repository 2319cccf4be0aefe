"""Notices that a client has left while its request waits or runs."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from api.http.asgi import Call, ClientLeft
from api.http.direct import connection_of


@contextmanager
def while_client_stays(call: Call) -> Iterator[None]:
    """Interrupt the block with `ClientLeft` if the client disconnects."""
    task = asyncio.current_task()
    assert task is not None

    connection = connection_of(call.scope)
    if not connection.watch(task.cancel):
        raise ClientLeft
    try:
        yield
    except asyncio.CancelledError:
        if connection.is_lost and not task.uncancel():
            raise ClientLeft from None
        raise
    finally:
        connection.on_lost = None
