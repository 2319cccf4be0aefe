"""The `kvrouter` command. Each subcommand imports what it needs when it runs."""

import inspect
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
import uvloop

from api.commands.simulate.command import simulate
from api.server.logs import configure_logs
from api.server.settings import GUARDING_KEYS, Settings, load_settings
from router.errors import CannotStart

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_FIRST = ("host", "port", "workers", "tokenizer", "policy", "state_dir", "redis_url", "record")
_REPEATED = {"workers": "URL", "cors_origins": "ORIGIN", **dict.fromkeys(GUARDING_KEYS, "KEY")}
_USUAL_URL = "http://127.0.0.1:8080"
_Url = Annotated[str, typer.Option(envvar="KVROUTER_URL", help="The router.")]
_AdminKey = Annotated[str | None, typer.Option(envvar="KVROUTER_ADMIN_KEY", help="Its admin key.")]
_CaCert = Annotated[
    Path | None, typer.Option(help="The PEM file of its certificate's authority, for HTTPS.")
]


def _run(work: Callable[[], Coroutine[Any, Any, bool | None]]) -> None:
    """Exits with 2 for a set-up that is refused, and with 1 if `work` returns False."""
    try:
        succeeded = uvloop.run(work())
    except CannotStart as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
    if succeeded is False:
        raise typer.Exit(1)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"kvrouter {version('kvrouter')}")
        raise typer.Exit


@app.callback()
def kvrouter(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Sends each LLM request to the worker that will answer it soonest."""


def _flag(name: str) -> inspect.Parameter:
    """Values stay text here, so that flags, variables and the file are all checked one way."""
    field = Settings.model_fields[name]
    flag, metavar = "--" + name.replace("_", "-"), None
    kind: Any = str | None
    if name in _REPEATED:
        kind, metavar = list[str] | None, _REPEATED[name]
        flag = "--worker" if name == "workers" else flag
    elif field.annotation is bool:
        flag, kind = f"{flag}/--no-{flag[2:]}", bool | None
    elif get_origin(field.annotation) is Literal:
        metavar = "|".join(get_args(field.annotation))
    elif "int" in str(field.annotation) or "float" in str(field.annotation):
        metavar = "N"
    default = f" Default: {field.default}." if field.default not in (None, []) else ""
    panel = "Discovery" if name.startswith(("discover", "kube")) else "Tuning and limits"
    panel = "Keys" if name.endswith("_key") else panel
    option = typer.Option(
        flag,
        help=f"{field.description}{default}",
        metavar=metavar,
        show_default=False,
        rich_help_panel=None if name in _FIRST else panel,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )


def serve(
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings.")] = None,
    **flags: Any,
) -> None:
    """Run the router. Each option is also a KVROUTER_* variable and a key in the YAML file."""
    from api.commands import serve as server

    async def work() -> None:
        configure_logs("text", "info")
        given = {name: value for name, value in flags.items() if value not in (None, [])}
        settings = load_settings(given, config)
        configure_logs(settings.log_format, settings.log_level)
        await server.serve(settings)

    _run(work)


_names = dict.fromkeys([*_FIRST, *Settings.model_fields])
_parameters = [inspect.signature(serve).parameters["config"], *map(_flag, _names)]
serve.__signature__ = inspect.Signature(_parameters)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters}
app.command()(serve)


@app.command()
def demo(
    requests: Annotated[
        int | None, typer.Option(min=1, help="Stop after this many, and compare with round-robin.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Default: 8080, or a free one.")
    ] = None,
    agents: Annotated[
        bool, typer.Option("--agents", help="Overload the caches with agents, for 40 seconds.")
    ] = False,
    restart: Annotated[
        bool, typer.Option("--restart", help="Replace the workers under agents, for 20 seconds.")
    ] = False,
) -> None:
    """Run the router in front of four simulated workers, with chat-like traffic."""
    from api.commands.demo.run import run_demo

    configure_logs("text", "warning")
    if agents and restart:
        raise typer.BadParameter("--agents is another demo.", param_hint="--restart")
    if requests and (agents or restart):
        flag = "--agents" if agents else "--restart"
        raise typer.BadParameter(f"{flag} runs for a fixed time.", param_hint="--requests")
    _run(lambda: run_demo(requests, port, agents=agents, restart=restart))


@app.command()
def doctor(
    worker: Annotated[list[str], typer.Option(metavar="URL", help="An engine to check.")],
    worker_key: Annotated[
        str | None, typer.Option(envvar="KVROUTER_WORKER_KEY", help="Its bearer key.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(envvar="KVROUTER_TOKENIZER", help="A hub name or folder.")
    ] = None,
    events: Annotated[
        str | None, typer.Option(help="Its event endpoint, if it cannot tell.")
    ] = None,
    replay: Annotated[
        str | None, typer.Option(help="Its replay endpoint, if it cannot tell.")
    ] = None,
    peer_port: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=65535, help="Also prove pulls between the workers. One port, or one each."
        ),
    ] = None,
) -> None:
    """Check an engine from end to end, and say what mends whatever fails."""
    from api.commands.doctor import examine_all
    from api.commands.doctor_peers import examine_pulls

    if peer_port and (len(worker) < 2 or len(peer_port) not in (1, len(worker))):
        message = "give two or more workers, and one port for all or one for each."
        raise typer.BadParameter(message, param_hint="--peer-port")

    async def work() -> bool:
        passed = await examine_all(worker, worker_key, tokenizer, events, replay)
        if peer_port:
            return await examine_pulls(worker, peer_port, worker_key) and passed
        if len(worker) > 1:
            typer.echo("If they are to pull KV from each other, --peer-port PORT checks that.")
        return passed

    logging.disable(logging.ERROR)  # each finding is printed once, as a check
    _run(work)


@app.command()
def status(url: _Url = _USUAL_URL, admin_key: _AdminKey = None, ca_cert: _CaCert = None) -> None:
    """Print a running router's workers and problems."""
    from api.commands.status import print_status

    _run(lambda: print_status(url, admin_key, ca_cert))


@app.command()
def drain(
    worker: Annotated[str, typer.Argument(metavar="WORKER", help="Its id, as `status` shows it.")],
    wait: Annotated[bool, typer.Option("--wait", help="Return once it can be stopped.")] = False,
    timeout: Annotated[
        float, typer.Option(min=0, help="Seconds after which --wait gives up, with status 1.")
    ] = 600.0,
    undo: Annotated[bool, typer.Option("--undo", help="Have it take requests again.")] = False,
    url: _Url = _USUAL_URL,
    admin_key: _AdminKey = None,
    ca_cert: _CaCert = None,
) -> None:
    """Stop a worker's new requests, while its peers take over its sessions."""
    from api.commands.drain import drain as run_drain
    from api.commands.remote import with_router

    if wait and undo:
        raise typer.BadParameter("--undo leaves nothing to wait for.", param_hint="--wait")
    work = partial(run_drain, id=worker, undo=undo, wait_seconds=timeout if wait else None)
    _run(lambda: with_router(url, admin_key, ca_cert, work))


app.command()(simulate)


def main() -> None:
    app()
