"""Which name a request is routed by. vLLM and SGLang name an adapter in different ways."""

from router.engines.text import Json
from router.engines.token_route import first_of
from router.errors import BadInput, NotFound, quoted
from router.fleet.fleet import Fleet
from router.fleet.model import Model


async def routing_name(fleet: Fleet, name: object, lora_path: object = None) -> object:
    """The body's `model`, or BASE:ADAPTER if SGLang's `lora_path` names an adapter.

    A name that no worker has listed may be an adapter loaded a moment ago, so they are asked again.
    """
    if name and isinstance(name, str) and not fleet.serves(name):
        await fleet.model_lists.refresh()
    lora_path = lora_path and first_of(lora_path)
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


def would_run_base_model(model: Model, path: str, body: Json) -> set[str]:
    """The workers that have this adapter, but would ignore it as this body names it here."""
    if model.adapter is None:
        return set()
    names_it = {
        "model": body.get("model") == model.name,
        "lora_path": first_of(body.get("lora_path")) == model.adapter,
    }
    ids, fix = set(), "Use chat completions or vLLM for an adapter."
    for worker in model.workers:
        fields = worker.engine.adapter_fields.get(path)
        if fields is not None and not any(map(names_it.get, fields)):
            ids.add(worker.id)
            fix = f"Name the adapter in `{fields[0]}`." if fields else fix
    if len(ids) == len(model.workers):
        raise BadInput(
            "adapter_unsupported",
            f"SGLang would run the base model for {quoted(model.name)} on {path}. {fix}",
        )
    if model.adapter == model.name:
        ids |= {worker.id for worker in model.workers if worker.engine.prefixes_adapters}
    if len(ids) == len(model.workers):
        raise NotFound(
            "model_not_found",
            f"SGLang would run the base model for {quoted(model.name)}. "
            f"Set `model` to {quoted(f'{model.base}:{model.name}')}.",
        )
    return ids
