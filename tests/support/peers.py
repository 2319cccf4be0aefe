"""Two workers that can pull from each other, and a session that only the first one holds."""

from tests.support.engines import COMPLETIONS
from tests.support.router import eventually

TURN = {"model": "demo", "prompt": list(range(100))}


async def start_peers(start_worker, **options):
    peers = {}
    return [await start_worker(peers=peers, cpu_blocks=1000, **options) for _ in range(2)]


def specs_of(*workers):
    return [
        {"id": id, "url": worker.url, "peer": {"group": "g", "port": worker.port}}
        for id, worker in zip("ab", workers, strict=False)
    ]


async def leave_on_a(router, body=TURN, path=COMPLETIONS, client=None, **options):
    """Have `a` serve a request, and then drain it."""
    before = (await router.worker("a"))["tiers"].get("cpu", 0)
    await router.ok("PUT", "/v1/workers/a", {"draining": False})
    await router.ok("PUT", "/v1/workers/b", {"draining": True})
    assert (await (client or router).post(path, body, **options)).status == 200

    async def is_offloaded():
        return (await router.worker("a"))["tiers"].get("cpu", 0) > before

    await eventually(is_offloaded)
    await router.ok("PUT", "/v1/workers/b", {"draining": False})
    await router.ok("PUT", "/v1/workers/a", {"draining": True})
