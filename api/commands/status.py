"""`kvrouter status`."""

from pathlib import Path

from rich.console import Console
from rich.table import Table

from api.commands.remote import (
    Json,
    RemoteRouter,
    RouterRefused,
    describe_handover,
    plain,
    with_router,
)


async def print_status(url: str, admin_key: str | None, ca_cert: Path | None = None) -> bool:
    return await with_router(url, admin_key, ca_cert, _print)


async def _print(router: RemoteRouter) -> bool:
    try:
        data = await router.call("GET", "/dashboard/data")
    except RouterRefused as error:
        raise router.not_a_router() if error.status == 404 else error from None
    _show(Console(highlight=False), router.url, data)
    return True


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def _show_outcomes(console: Console, outcomes: Json) -> None:
    for failure in outcomes["failures"]:
        title = plain(f"{failure['title']}. ", "bold red" if failure["tone"] == "bad" else "yellow")
        console.print(title + plain(failure["detail"]), soft_wrap=True)
    errors, requests = outcomes["errors"], outcomes["requests"]
    if requests:
        figure = f"{errors:,} of {requests:,} requests ({_share(errors, requests)})"
        console.print(plain(f"Errors in the last minute: {figure}"), soft_wrap=True)
    for cause in outcomes["causes"]:
        line = f"  {cause['requests']:,} got {cause['status']} {cause['code']}: {cause['detail']}"
        console.print(plain(line), soft_wrap=True)


def _describe_pressure(pressure: Json) -> str:
    line = f"{pressure['model']}: saturation {pressure['saturation']:.0%}, admission "
    if not pressure["is_admission_on"]:
        return line + "off"
    line += f"on, {pressure['cold_requests']:,} cold request(s) waiting"
    if unsized := pressure["unsized_workers"]:
        line += f". It sets no limit on {unsized} worker(s) of unknown size: give `capacity_tokens`"
    return line


def _show(console: Console, url: str, data: Json) -> None:
    heading = (
        f"kvrouter {data['version']} at {url}: policy {data['policy']}, "
        f"{data['replicas']} replica(s), {data['held_requests']} held"
    )
    console.print(plain(heading), soft_wrap=True)
    _show_outcomes(console, data["outcomes"])
    for pressure in data["pressure"]:
        console.print(plain(_describe_pressure(pressure)), soft_wrap=True)
    table = Table(box=None, pad_edge=False)
    for name in ("worker", "model", "state"):
        table.add_column(name, overflow="fold")
    for name in ("active", "blocks", "predicted", "actual", "checked"):
        table.add_column(name, justify="right")
    for worker in data["workers"]:
        counts, state = worker["accuracy"], worker["state"]
        table.add_row(
            plain(worker["id"]),
            plain(worker["model"] or "-"),
            plain(state, "green" if state == "ready" else "yellow"),
            str(worker["active_requests"]),
            f"{worker['blocks']:,}",
            _share(counts["routed_overlap_tokens"], counts["routed_prompt_tokens"]),
            _share(counts["actual_tokens"], counts["checked_prompt_tokens"]),
            _share(counts["checked_replies"], counts["replies"]),
        )
    if not console.is_terminal:
        console.width = 500  # a pipe has no edge to fold names at
    console.print(table)
    for worker in data["workers"]:
        if worker["handover"]:
            console.print(plain(describe_handover(worker)), soft_wrap=True)
    for owner in [{"id": "router", "problems": data["problems"]}, *data["workers"]]:
        for problem in owner["problems"]:
            label = plain(f"{owner['id']}: {problem['code']}: ", "bold red")
            console.print(label + plain(problem["message"]), soft_wrap=True)
