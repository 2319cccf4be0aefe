"""The `kvrouter` command's entry."""

import os
import signal
import sys


def main() -> None:
    # Importing the rest takes a second, and PID 1 gets no signal for which it has no handler.
    if sys.argv[1:2] == ["serve"]:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from api.commands import cli

    cli.main()


if __name__ == "__main__":
    main()
