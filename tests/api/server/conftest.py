import asyncio

import pytest


@pytest.fixture
def dial(cleanup):
    async def dial(router, sent=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", router.url.rpartition(":")[2])
        cleanup.callback(writer.close)
        writer.write(sent)
        return reader, writer

    return dial
