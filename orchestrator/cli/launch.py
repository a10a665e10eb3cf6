"""Starting sweeps: init, plan, run and submit."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli import output
from orchestrator.cli.output import Json, Simulate, pairs
from orchestrator.errors import InputError
from orchestrator.paths import Home

if TYPE_CHECKING:
    from orchestrator.spec.model import Spec

Words = Annotated[list[str] | None, typer.Argument(metavar="SPEC | -- COMMAND", show_default=False)]
Clocks = Annotated[str | None, typer.Option(metavar="MHZ", help="Graphics clocks: 900,1200 or 900:max:105 or all.")]
Memory = Annotated[str | None, typer.Option(metavar="MHZ", help="Memory clocks, written the same way.")]
Caps = Annotated[str | None, typer.Option(metavar="WATTS", help="Power limits: 300,400 or min:max:50.")]
Gpus = Annotated[str | None, typer.Option("--gpu", "--gpus", metavar="N,…", help="Indices or UUIDs.")]
Params = Annotated[list[str] | None, typer.Option("--param", "-p", metavar="NAME=A,B", help="A parameter to sweep.")]
Builtin = Annotated[str | None, typer.Option(metavar="NAME", help="A built-in workload in place of a command.")]
Name = Annotated[str | None, typer.Option(help="The sweep's name.")]
Repeats = Annotated[int | None, typer.Option(help="Runs of each point.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any spec key: goal.max_slowdown=5%.")
]
FLAG_KEYS = {"clocks": "sweep.graphics_mhz", "memory": "sweep.memory_mhz", "caps": "sweep.power_limit_w"}
FLAG_KEYS |= {"builtin": "workload.builtin", "name": "name", "repeats": "repeats"}


def _toml_value(text: str) -> Any:
    import tomllib

    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text


def spec_from(flags: dict[str, Any]) -> "Spec":
    """The spec that a file, flags and a command add up to."""
    from orchestrator.importing.table import scalar
    from orchestrator.spec.load import read_document, validate
    from orchestrator.spec.model import Spec

    words = list(flags["words"] or ())
    command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    files = words[: len(words) - len(command)]
    if len(files) > 1:
        raise InputError(f"Give one spec file, or put -- before a command: … -- {shlex.join(files)}")
    if not (files or command or flags["builtin"] or flags.get("simulate")):
        raise InputError("Give a spec file, or a command after --. `sweepctl init` writes a starter spec.")
    data = read_document(Path(files[0])) if files else {}
    data.setdefault(
        "name",
        Path(files[0]).stem if files and files[0] != "-" else flags["builtin"] or Path([*command, "replay"][0]).name,
    )
    changes = [(key, flags[flag]) for flag, key in FLAG_KEYS.items() if flags[flag] is not None]
    changes += [("workload.command", command)] * bool(command)
    changes += [("gpus", [scalar(word.strip()) for word in flags["gpus"].split(",")])] if flags["gpus"] else []
    changes += [
        (f"sweep.params.{name}", list(map(scalar, text.split(",")))) for name, text in pairs("--param", flags["params"])
    ]
    changes += [(key, _toml_value(text)) for key, text in pairs("--set", flags["settings"])]
    for key, value in changes:
        *parents, last = key.split(".")
        section = data
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section[last] = value
    return validate(Spec, data, files[0] if files else "The sweep")


def check_programs(spec: "Spec") -> None:
    """Refuse now what could only fail later. This runs with the user's own rights."""
    workload = spec.workload
    if workload is None or "{" in (workload.cwd or "") or workload.setup:
        return
    if not os.path.isdir(directory := workload.cwd or "."):
        raise InputError(f"workload.cwd: there is no folder {directory!r}. It is relative to where sweepctl is called.")
    for argv in filter(None, (workload.command, workload.server.command if workload.server else None)):
        program = os.path.join(directory, argv[0]) if "/" in argv[0] else argv[0]
        if (
            "{" not in program
            and not workload.before_run
            and not shutil.which(program, path=str(workload.env.get("PATH", "")) or None)
        ):
            raise InputError(
                f"workload.command: {argv[0]!r} is not a program that can be run. Check its path and its x bit."
            )


def plan(
    words: Words = None, clocks: Clocks = None, memory: Memory = None, caps: Caps = None, gpus: Gpus = None,
    params: Params = None, builtin: Builtin = None, name: Name = None, repeats: Repeats = None,
    settings: Settings = None, simulate: Simulate = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Show what a sweep would do, changing nothing.

    \b
    sweepctl plan sweep.toml
    sweepctl plan --simulate v100 --clocks 600:max:200 --builtin gemm
    """
    spec = spec_from(locals())
    from orchestrator.cli import planning

    planning.show(spec, simulate, as_json)


def run(
    words: Words = None, clocks: Clocks = None, memory: Memory = None, caps: Caps = None, gpus: Gpus = None,
    params: Params = None, builtin: Builtin = None, name: Name = None, repeats: Repeats = None,
    settings: Settings = None, simulate: Simulate = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Run a sweep in this terminal. Ctrl-C pauses it.

    \b
    sweepctl run sweep.toml
    sudo sweepctl run --clocks 900:max:105 --caps 300,400 -- python train.py
    sweepctl run -p batch=32,64 -- python train.py --batch {batch}
    """
    spec = spec_from(locals())
    from orchestrator.cli import terminal

    if not simulate:
        check_programs(spec)
    terminal.conclude(*terminal.start(spec, simulate), as_json)


def context(**more: Any) -> dict[str, Any]:
    """Where and how the daemon is to run things for us. Who we are, it learns from the kernel."""
    from orchestrator.processes import Identity

    caller = Identity.of_caller()
    env = {
        name: value
        for name, value in caller.env.items()
        if name and (name + value).encode(errors="replace").decode() == name + value
    }
    run_as = {"uid": caller.uid, "gid": caller.gid, "groups": caller.groups} if caller.uid != os.geteuid() else None
    return {"cwd": caller.cwd, "env": env, "run_as": run_as, **more}


def submit(
    words: Words = None, clocks: Clocks = None, memory: Memory = None, caps: Caps = None, gpus: Gpus = None,
    params: Params = None, builtin: Builtin = None, name: Name = None, repeats: Repeats = None,
    settings: Settings = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Make one exclusive Slurm job for each node.")] = False,
    nodes: Annotated[str | None, typer.Option(metavar="LIST", help="With --slurm: the nodes, like gpu[01-04].")] = None,
    sbatch: Annotated[str, typer.Option(metavar="OPTIONS", help="With --slurm: more options for sbatch.")] = "",
    as_json: Json = False,
) -> None:  # fmt: skip
    """Queue a sweep with the daemon, and print its id.

    \b
    sweepctl submit sweep.toml --set 'schedule.window=weekdays 22:00-07:00'
    sweepctl submit sweep.toml --slurm --nodes gpu[01-04] --sbatch '--time=8:00:00'
    """
    spec = spec_from(locals())
    from orchestrator.daemon.client import Client

    if slurm:
        from orchestrator.app import slurm as cluster

        jobs = cluster.submit(spec, nodes, sbatch)
        return output.tell(
            as_json, {"jobs": jobs}, "\n".join(f"Slurm job {job['job']} on {job['node']}" for job in jobs)
        )
    if nodes or sbatch:
        raise InputError("--nodes and --sbatch go with --slurm.")
    client = Client.require(Home.find())
    if not client.call("ping")["simulate"]:
        check_programs(spec)
    answer = client.call("sweeps", body=context(spec=spec.to_json()))
    for warning in answer["warnings"]:
        output.warn(warning)
    return output.tell(as_json, answer["sweeps"][0] | answer, "\n".join(sweep["id"] for sweep in answer["sweeps"]))


def init(
    path: Annotated[Path, typer.Argument(help="The file to write; - for standard output.")] = Path("sweep.toml"),
    gpu: Annotated[str, typer.Option(metavar="N", help="The GPU whose ranges it uses.")] = "0",
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema of specs, for editors.")] = False,
    simulate: Simulate = None,
    as_json: Json = False,
) -> None:
    """Write a commented starter spec for the GPU at hand.

    \b
    sweepctl init
    sweepctl init --schema > spec.schema.json
    """
    from orchestrator.gpu import probe
    from orchestrator.gpu.device import select
    from orchestrator.scheduler.admission import canonical, gpus_of
    from orchestrator.spec.starter import json_schema, starter

    if schema:
        return output.emit(json_schema())
    text = starter(select(gpus_of(canonical(simulate), probe.survey)[0], gpu))
    if str(path) == "-":
        return output.emit({"spec": text}) if as_json else output.say(text, fold=False)
    if path.exists():
        raise InputError(f"{path} exists already. Name another file: sweepctl init other.toml")
    with output.replacing(path) as file:
        file.write(text)
    flag = f" --simulate {shlex.quote(simulate)}" if simulate else ""
    message = f"Wrote {path}. Put your command in it, then: `sweepctl plan {shlex.quote(str(path))}{flag}`"
    return output.tell(as_json, {"path": str(path), "spec": text}, message)
