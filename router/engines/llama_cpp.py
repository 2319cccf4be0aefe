"""llama.cpp's profile. It sends no events, so its hits are estimated."""

from router.engines.profile import EngineProfile
from router.engines.vllm.profile import VLLM

LLAMA_CPP = EngineProfile(
    "llama.cpp",
    rendering=VLLM.rendering,
    owned_by=("llamacpp",),
    gauges={
        "llamacpp:requests_processing": "running",
        "llamacpp:requests_deferred": "waiting",
        "llamacpp:n_decode_total": "progress",
    },
    tokenizes=False,
)
