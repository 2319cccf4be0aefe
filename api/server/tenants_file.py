"""Reads the tenants from the settings or from their file, and follows that file's changes."""

import asyncio
import logging
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from api.server.settings import GUARDING_KEYS, Settings, parse_yaml
from router.errors import CannotStart, explained
from router.requests.tenants.directory import TenantDirectory
from router.requests.tenants.spec import TenantSpec, TenantSpecs
from router.tasks import Tasks, repeat

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
_MAX_FILE_BYTES = 1 << 20  # A Kubernetes Secret holds no more.


class _FileContent(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    tenants: TenantSpecs


class TenantsSource:
    """Owns the reading of tenants into `directory`. A bad file leaves the last good list there."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.path = settings.tenants_file
        self._seen = self._applied = _read(self.path) if self.path else b""
        specs = _parse(self._seen, self.path) if self.path else settings.tenants
        self.directory = TenantDirectory(self._checked(specs), settings.tenant_header)
        self._tasks = Tasks()

    def start(self) -> None:
        if self.path:
            self._tasks.start(repeat(self.poll, _POLL_SECONDS))

    async def close(self) -> None:
        await self._tasks.close()

    async def poll(self) -> None:
        """Contents are compared, since Kubernetes swaps a link and editors replace the file."""
        assert self.path is not None
        before, self._seen = self._seen, await asyncio.to_thread(_read, self.path)
        # A file that is half written can be valid, so it must read the same twice.
        if self._seen != before or self._seen == self._applied:
            return
        self._applied = self._seen
        try:
            specs = self._checked(await asyncio.to_thread(_parse, self._seen, self.path))
        except CannotStart as error:
            self.directory.error = f"{error} The last good list stays in use."
            log.warning("%s", self.directory.error)
        else:
            self.directory.replace(specs)
            self.directory.error = None
            log.info("Read %d tenants from %s", len(specs), self.path)

    def _checked(self, specs: list[TenantSpec]) -> list[TenantSpec]:
        for setting in GUARDING_KEYS:
            keys = set(getattr(self._settings, setting))
            if owner := next((spec for spec in specs if keys.intersection(spec.keys)), None):
                raise CannotStart(f"A key of the tenant {owner.name!r} is also the {setting}.")
        return specs


def _read(path: Path) -> bytes | str:
    """The file's content, or why it cannot be read."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        return str(error.strerror)
    return content if len(content) <= _MAX_FILE_BYTES else "it is larger than 1 MiB"


def _parse(content: bytes | str, path: Path) -> list[TenantSpec]:
    if isinstance(content, str):
        raise CannotStart(f"The tenants file {path} cannot be read: {content}.")
    given = parse_yaml(content, str(path))
    if not isinstance(given, list | dict):
        raise CannotStart(f"{path} must hold a list under `tenants:`. For none, `tenants: []`.")
    try:
        fields = {"tenants": given} if isinstance(given, list) else given
        return _FileContent.model_validate(fields).tenants
    except ValidationError as error:
        raise CannotStart(f"Bad tenant in {path}. {explained(error.errors())}") from None
