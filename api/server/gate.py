"""What a request passes before its route runs: first its key, and only then its body."""

import codecs
import time

from api.server.access import Access, Need
from api.server.call import Call
from api.server.errors import UnsupportedEncoding
from router.scheduling.memory import IncomingBody
from router.telemetry.requests.journal import RequestJournal

_UNENCODED = (b"", b"identity")


class Gate:
    """Admits requests, for plain endpoints and FastAPI's routes alike."""

    def __init__(self, access: Access, journal: RequestJournal, max_body_bytes: int) -> None:
        self.access = access
        self._journal = journal
        self._max_body_bytes = max_body_bytes

    def admit(self, call: Call, need: Need) -> None:
        if need == "api":
            self.begin_record(call)
        self.access.check(call.head, need)
        if need == "api":
            tenant = call.memory.tenant = self.access.tenant_of(call.head)
            call.record.on_accepted(tenant)

    def begin_record(self, call: Call) -> None:
        """Only clients' requests enter the journal: probes, events and administration do not."""
        head, record = call.head, call.record
        if record.id:
            return
        given_id = head.header(b"x-request-id", b"").decode(errors="replace")
        self._journal.begin(record, given_id, time.monotonic())
        if tracer := self._journal.tracer:
            headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in head.headers}
            tracer.begin(record, headers)

    async def read_body(self, call: Call) -> None:
        if call.record.read_at is not None:
            return
        encoding = call.head.header(b"content-encoding", b"")
        if encoding.lower() not in _UNENCODED:
            raise UnsupportedEncoding(encoding.decode("latin-1"))
        incoming = IncomingBody(call.memory, self._max_body_bytes, call.channel.promised_bytes)
        await call.channel.read_body(incoming)
        call.body = incoming.take().removeprefix(codecs.BOM_UTF8)  # Editors on Windows add one.
        call.record.read_at = time.monotonic()
