"""Starts the endpoint picker, whose packages are an optional extra."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from api.server.application import Application
from api.server.settings import Settings
from api.server.tls import Certificate
from router.errors import CannotStart

if TYPE_CHECKING:
    from api.picker.server import PickerServer


async def start_picker(
    settings: Settings,
    app: Application,
    is_ready: Callable[[], bool],
    certificate: Certificate | None,
) -> "PickerServer | None":
    if settings.picker_port is None:
        if settings.picker_health_port is not None:
            raise CannotStart("--picker-health-port needs --picker-port.")
        return None
    try:
        from api.picker.certificate import grpc_credentials
        from api.picker.handler import process
        from api.picker.server import PickerServer
    except ImportError as error:
        raise CannotStart(
            f"--picker-port needs the gateway extra ({error}). "
            "Install it with: pip install 'kvrouter[gateway]'"
        ) from None
    picker = PickerServer(settings, partial(process, app), is_ready)
    given = (lambda: certificate.pem) if certificate else None
    await picker.start(grpc_credentials(given) if settings.picker_tls else None)
    return picker
