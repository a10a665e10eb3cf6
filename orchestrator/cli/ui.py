"""The live page."""

import os
import socket
import sys
from typing import Annotated

import typer

from orchestrator.cli import output
from orchestrator.cli.output import Json
from orchestrator.users import caller_name


def ui(
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="By default 8642 if it is free. 0 takes any.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Watch GPUs, queue, results and savings in a browser. It only reads.

    \b
    sweepctl ui
    sweepctl ui --port 9000
    """
    import asyncio

    from orchestrator.app.previews import why_no_charts
    from orchestrator.ui import server

    listener = server.listen(port)
    chosen = listener.getsockname()[1]

    def announce(url: str) -> None:
        tunnel = f"ssh -N -L {chosen}:{server.LOOPBACK}:{chosen} {caller_name()}@{socket.gethostname()}"
        if as_json:
            output.emit({"url": url, "port": chosen, "tunnel": tunnel})
        else:
            output.say(f"{url}\nFrom another computer, first run there: {tunnel}", fold=False)
            output.say("Whoever has the address can read what you can. Ctrl-C ends it.")
        sys.stdout.flush()
        if why := why_no_charts():
            output.warn(why)

    asyncio.new_event_loop().run_until_complete(server.serve(listener, announce))
    sys.stderr.flush()
    os._exit(0)  # a thread that waits for the daemon or the database must not hold the exit up
