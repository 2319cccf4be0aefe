"""The options of `kvrouter simulate`. Every command loads this module, so its imports are light."""

import math
from pathlib import Path
from typing import Annotated, Literal

import typer


def _positive(rate: float | None) -> float | None:
    if rate is not None and not 1e-3 <= rate <= 1e6:
        raise typer.BadParameter("it must be from 0.001 to 1000000 requests a second.")
    return rate


def simulate(
    trace: Annotated[
        Path,
        typer.Argument(metavar="TRACE", help="Mooncake's, AIPerf's or Bailian's JSON Lines."),
    ],
    workers: Annotated[int, typer.Option(min=1, max=4096, help="How many workers.")] = 8,
    rate: Annotated[
        float | None,
        typer.Option(callback=_positive, help="Requests a second. Default: the trace's own."),
    ] = None,
    users: Annotated[
        str | None,
        typer.Option(help="Play the trace's sessions in a closed loop: 64, or 64,96,128."),
    ] = None,
    seconds: Annotated[
        int | None,
        typer.Option(min=1, max=10**6, help="With --users, a run's simulated time. Default: 3600."),
    ] = None,
    policy: Annotated[
        str | None, typer.Option(help="Policies to compare, with commas between. Default: all.")
    ] = None,
    hardware: Annotated[
        Literal["8b", "70b"], typer.Option(help="A worker: 8B on one H100, or 70B on eight.")
    ] = "8b",
    cache_tokens: Annotated[
        int | None,
        typer.Option(min=512, max=10**9, help="A worker's KV cache. Default: the hardware's."),
    ] = None,
    cpu_tokens: Annotated[
        int, typer.Option(min=0, max=10**10, help="A worker's CPU offload tier. Default: none.")
    ] = 0,
    peers: Annotated[
        bool, typer.Option("--peers", help="Workers pull prefixes from each other's CPU tiers.")
    ] = False,
    network_gbits: Annotated[
        float, typer.Option(min=0.01, max=10**6, help="With --peers, a worker's link in Gbit/s.")
    ] = 200.0,
    replace_every: Annotated[
        float | None,
        typer.Option(min=1, max=10**6, help="Seconds between replacing one worker and the next."),
    ] = None,
    admission: Annotated[
        bool, typer.Option(help="Whether `balanced` holds cold requests while caches are full.")
    ] = True,
    hold: Annotated[
        bool, typer.Option(help="Whether `balanced` holds requests, as the proxy does.")
    ] = True,
    speed: Annotated[
        float, typer.Option(min=0.01, max=100, help="Workers are this many times as fast.")
    ] = 1.0,
    unstreamed: Annotated[
        float, typer.Option(min=0, max=1, help="The share of requests that do not stream.")
    ] = 0.0,
    questions: Annotated[
        float, typer.Option(min=0, max=1, help="The share that only ask /v1/route where to go.")
    ] = 0.0,
    give_up: Annotated[
        float, typer.Option(min=0.001, help="Seconds without a reply until a client leaves.")
    ] = math.inf,
    block_size: Annotated[
        int | None,
        typer.Option(min=1, help="Tokens for each of the trace's ids. Default: its format's."),
    ] = None,
    turns: Annotated[
        Literal["whole", "new"] | None,
        typer.Option(help="What a session's later turns list. Default: what the trace shows."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    report: Annotated[
        Path | None, typer.Option(help="Also write an HTML report with charts to this file.")
    ] = None,
) -> None:
    """Replay a trace against modelled workers, and compare routing policies on it."""
    from api.commands.simulate import lists, output
    from router.simulation import comparison
    from router.simulation.clients import ClientMix
    from router.simulation.comparison import BadOption
    from router.simulation.traces.lines import BadTrace
    from router.simulation.traces.reader import read_trace
    from router.telemetry.trace import TRACE_BLOCK

    try:
        names = lists.policy_names(policy)
        counts = lists.user_counts(users)
        if counts and rate:
            raise BadOption("Give --users or --rate, not both: users set their own rate.")
        if seconds and not counts:
            raise BadOption("--seconds needs --users. A replay lasts as its trace does.")
        if 0 < cpu_tokens < TRACE_BLOCK:
            raise BadOption(f"--cpu-tokens must be 0, or at least {TRACE_BLOCK}.")
        if peers and not cpu_tokens:
            raise BadOption("--peers needs --cpu-tokens: a peer serves its CPU tier.")

        if report:
            output.check_writable(report, trace)

        seconds = seconds or 3600
        clients = ClientMix(unstreamed, questions, give_up)
        setup = comparison.Setup(
            trace,
            workers,
            rate,
            hardware,
            cache_tokens,
            cpu_tokens,
            hold,
            admission,
            seconds,
            speed,
            clients,
            network_gbits if peers else None,
            replace_every,
        )
        requests, warnings = read_trace(
            trace, block_size=block_size, later_turns=turns, is_closed_loop=bool(counts)
        )
        warnings += comparison.warnings_about(requests, is_closed_loop=bool(counts))
        compared = comparison.compare(setup, requests, names, counts, output.show_progress)
        output.print_json(compared) if as_json else output.print_tables(compared)
        for warning in warnings:
            typer.echo(f"Warning: {warning}", err=True)
        if report:
            output.write_report(compared, warnings, report)
    except (BadTrace, BadOption) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
