"""Which name a request is routed by. vLLM and SGLang name an adapter in different ways."""

from router.core.errors import NotFound, quoted
from router.fleet.fleet import Fleet
from router.fleet.model import Model


async def routing_name(fleet: Fleet, name: object, lora_path: object = None) -> object:
    """The body's `model`, or BASE:ADAPTER if SGLang's `lora_path` names an adapter.

    A name that no worker has listed may be an adapter loaded a moment ago, so they are asked again.
    """
    if name and isinstance(name, str) and not fleet.serves(name):
        await fleet.model_lists.refresh()
    if isinstance(lora_path, list):  # A batch is routed by its first prompt.
        lora_path = next(iter(lora_path), None)
    if not (lora_path and isinstance(lora_path, str)):
        return name
    model = fleet.model(name) if name and isinstance(name, str) else fleet.sole_model()
    # Other engines ignore the field, and in SGLang an adapter in `model` comes first.
    if model is None or model.adapter not in (None, model.name):
        return name
    if not any(worker.engine.prefixes_adapters for worker in model.workers):
        return name
    prefixed = f"{model.base}:{lora_path}"
    if not fleet.serves(prefixed):
        await fleet.model_lists.refresh()
    return prefixed if fleet.serves(prefixed) else name


def would_run_base_model(model: Model) -> set[str]:
    """The workers that have this adapter, but would silently ignore it under this name."""
    if model.adapter != model.name:
        return set()
    ids = {worker.id for worker in model.workers if worker.engine.prefixes_adapters}
    if len(ids) == len(model.workers):
        raise NotFound(
            "model_not_found",
            f"SGLang would run the base model for {quoted(model.name)}. "
            f"Set `model` to {quoted(f'{model.base}:{model.name}')}.",
        )
    return ids
