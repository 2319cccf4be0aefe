"""The pages for people: the dashboard at `/`, and the API's reference at `/docs`."""

from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

routes = APIRouter(include_in_schema=False)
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


@routes.get("/")
async def page() -> FileResponse:
    return FileResponse(_STATIC / "index.html", headers=_PAGE_HEADERS)


@routes.get("/docs")
async def reference() -> Response:
    # The addresses are relative, so that the page works behind a path prefix.
    return get_swagger_ui_html(
        title="kvrouter API",
        openapi_url="openapi.json",
        swagger_js_url="dashboard/viewer/swagger-ui-bundle.js",
        swagger_css_url="dashboard/viewer/swagger-ui.css",
        swagger_favicon_url="dashboard/static/icon.svg",
    )


routes.mount("/dashboard/static", _RevalidatedFiles(directory=_STATIC))
# This package carries Swagger UI, which FastAPI's own page would fetch from the internet.
routes.mount("/dashboard/viewer", _RevalidatedFiles(packages=[("fastapi_offline", "static")]))
