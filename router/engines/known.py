"""The engines that the router knows. docs/contributing.md shows how to add one."""

from dataclasses import replace
from typing import Annotated

from pydantic import GetPydanticSchema
from pydantic_core.core_schema import literal_schema

from router.engines.llama_cpp import LLAMA_CPP
from router.engines.profile import EngineProfile
from router.engines.sglang.profile import SGLANG
from router.engines.vllm.profile import VLLM

USUAL_RULES = VLLM.rendering
"""Any other engine is taken to render as vLLM does, until its replies say otherwise."""
OTHER = EngineProfile("other", USUAL_RULES)
UNIDENTIFIED = replace(
    OTHER,
    events_fix=f"If it publishes none, set the worker's `engine` to `other`. {VLLM.events_fix}",
    pull_apis=VLLM.pull_apis,  # Only vLLM is given a `peer`.
)
ENGINES = {engine.name: engine for engine in (VLLM, SGLANG, LLAMA_CPP, OTHER)}
EngineName = Annotated[str, GetPydanticSchema(lambda *_: literal_schema(list(ENGINES)))]
