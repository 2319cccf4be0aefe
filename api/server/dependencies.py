"""What FastAPI's routes depend on: the key that opens them, and the router's parts."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from fastapi.dependencies.models import Dependant
from starlette.types import Scope

from api.server.access import Access, Need
from api.server.call import Call
from router.scheduling.tenant import Tenant
from router.service.service import Service

CALL = "kvrouter.call"
"""The key under which a request's ASGI scope holds its `Call`."""


@dataclass(frozen=True)
class Key:
    need: Need

    async def __call__(self, request: Request) -> None:
        request.app.state.gate.admit(request.scope[CALL], self.need)


api_key = Key("api")
ingest_key = Key("ingest")
admin_key = Key("admin")


def keys_of(dependant: Dependant) -> list[Key]:
    own = [dependant.call] if isinstance(dependant.call, Key) else []
    return own + [key for inner in dependant.dependencies for key in keys_of(inner)]


async def read_call(scope: Scope) -> Call:
    """FastAPI reads a body before it runs any dependency, so the key is checked here as well."""
    gate, call = scope["app"].state.gate, scope[CALL]
    for key in keys_of(scope["route"].dependant) or [admin_key]:
        gate.admit(call, key.need)
    await gate.read_body(call)
    return call  # type: ignore[no-any-return]


async def _service(request: Request) -> Service:
    return request.app.state.service  # type: ignore[no-any-return]


async def _access(request: Request) -> Access:
    return request.app.state.gate.access  # type: ignore[no-any-return]


async def _tenant(request: Request, access: Annotated[Access, Depends(_access)]) -> Tenant:
    return access.tenant_of(request.scope[CALL].head)


async def _call(request: Request) -> Call:
    return await read_call(request.scope)


ServiceDep = Annotated[Service, Depends(_service)]
AccessDep = Annotated[Access, Depends(_access)]
TenantDep = Annotated[Tenant, Depends(_tenant)]
CallDep = Annotated[Call, Depends(_call)]
"""The request with its body as bytes, for a route that parses the body itself."""
