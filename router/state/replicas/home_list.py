"""Responses' homes in Redis, for replicas that join later."""

from router.requests.responses.homes import MAX_RESPONSES
from router.state.replicas.link import Link

_LINES_A_READ = 5000


class HomeList:
    """The log of homes as one Redis list, oldest first."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._key = link.key("responses")

    async def read(self) -> list[bytes]:
        """Reads from the end, because appends then repeat a line where they would skip one."""
        link, lines = self._link, list[bytes]()
        for end in range(0, 2 * MAX_RESPONSES, _LINES_A_READ):
            more = await link.run(link.redis.lrange(self._key, -end - _LINES_A_READ, -end - 1))
            lines[:0] = more
            if len(more) < _LINES_A_READ:
                break
        return lines

    async def append(self, lines: list[bytes]) -> None:
        await self._link.run(self._link.redis.rpush(self._key, *lines))
        await self._link.run(self._link.redis.ltrim(self._key, -MAX_RESPONSES, -1))
