"""`kvrouter status`."""

import ssl
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from api.config.settings import as_keys
from indexer.events.decode import DECODE_ERRORS
from router.core.errors import CannotStart
from router.fleet.client import CallFailed, WorkerClient
from router.fleet.spec import normal_url

Json = dict[str, Any]


def plain(text: object, style: str = "") -> Text:
    """Neither markup nor terminal controls, whatever a worker has named itself."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    return Text(shown, style)


async def print_status(url: str, admin_key: str | None, ca_cert: Path | None = None) -> bool:
    try:
        url = normal_url(url)
    except ValueError as error:
        raise CannotStart(f"--url: {error}.") from None
    try:
        admin_key = next(iter(as_keys(admin_key)), None)  # During a rotation there are several.
    except ValueError as error:
        raise CannotStart(f"--admin-key: {error}.") from None
    try:
        tls = ssl.create_default_context(cafile=ca_cert)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise CannotStart(f"--ca-cert {ca_cert} cannot be read: {cause}.") from None
    console = Console(highlight=False)
    try:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls)) as http:
            data = msgspec.json.decode(
                await WorkerClient(http, url, admin_key).call("/dashboard/data")
            )
        _show(console, url, data)
    except (CallFailed, KeyError, TypeError, *DECODE_ERRORS) as error:
        Console(stderr=True).print(plain(f"Error: {_explain(url, error)}"), soft_wrap=True)
        return False
    return True


def _explain(url: str, error: Exception) -> str:
    if isinstance(error, CallFailed) and error.is_refusal:
        return f"{url} wants its admin key. Give --admin-key, or start the router with one."
    if isinstance(error, CallFailed) and error.status is None:
        cause = str(error).partition(": ")[2]
        if isinstance(error.__context__, aiohttp.ClientConnectorCertificateError):
            why = getattr(error.__context__.certificate_error, "verify_message", cause)
            return f"{url} is not trusted: {why}. Give --ca-cert, and a name in its certificate."
        if url.startswith("http://") and "refused" not in cause:
            cause += "; if it has --tls-cert, use https://"
        return f"No router answers at {url}: {cause}. Start one, or give --url."
    return f"{url} is not a kvrouter. Give the router's address with --url."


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
    if "outcomes" in data:  # An older router does not send them.
        _show_outcomes(console, data["outcomes"])
    for pressure in data.get("pressure", ()):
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
    for owner in [{"id": "router", "problems": data["problems"]}, *data["workers"]]:
        for problem in owner["problems"]:
            label = plain(f"{owner['id']}: {problem['code']}: ", "bold red")
            console.print(label + plain(problem["message"]), soft_wrap=True)
