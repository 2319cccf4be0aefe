"""The body that one attempt sends to its worker."""

from api.server.call import Call
from router.engines.peer_pull import pulling_body
from router.requests.request import Request


def body_for(request: Request, call: Call) -> bytes:
    """The client's own, or a copy that names the peer to pull from. A retry needs the first."""
    if not request.decision.pull or (params := request.decision.transfer_params()) is None:
        return call.body
    call.keep_only(request.parsed.memory_bytes + len(call.body))
    return pulling_body(call.body, params)
