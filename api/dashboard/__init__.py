"""The page at `/`: static files that read `/dashboard/data`."""

from pathlib import Path

from fastapi import Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

from api.http.routes import Routes

_STATIC = Path(__file__).parent / "static"
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


class _RevalidatedFiles(StaticFiles):
    """After an upgrade, a browser must not run the old modules on the new data."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"
        return response


def dashboard_routes() -> Routes:
    routes = Routes("none")

    @routes.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(_STATIC / "index.html", headers=_PAGE_HEADERS)

    routes.mount("/dashboard/static", _RevalidatedFiles(directory=_STATIC))
    return routes
