"""Starting sweeps: init, plan, run and submit."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli import output
from orchestrator.cli.output import Json, MaxSlowdown, Simulate, pairs
from orchestrator.errors import InputError
from orchestrator.records import Scalar
from orchestrator.sweep import control

if TYPE_CHECKING:
    from orchestrator.spec.model import Spec

Words = Annotated[list[str] | None, typer.Argument(metavar="SPEC | -- COMMAND", show_default=False)]
Clocks = Annotated[str | None, typer.Option(metavar="MHZ", help="Graphics clocks: 900,1200 or 900:max:105 or all.")]
Memory = Annotated[str | None, typer.Option(metavar="MHZ", help="Memory clocks, written the same way.")]
Caps = Annotated[str | None, typer.Option(metavar="WATTS", help="Power limits: 300,400 or min:max:50 or 70%.")]
Gpus = Annotated[str | None, typer.Option("--gpu", "--gpus", metavar="N,…", help="Indices or UUIDs, or all.")]
Params = Annotated[list[str] | None, typer.Option("--param", "-p", metavar="NAME=A,B", help="A parameter to sweep.")]
Builtin = Annotated[str | None, typer.Option(metavar="NAME", help="A built-in workload in place of a command.")]
Name = Annotated[str | None, typer.Option(help="The sweep's name.")]
Within = Annotated[
    str | None, typer.Option(metavar="TIME", help="Search for the best setting, and end in this time: 10m.")
]
Repeats = Annotated[int | None, typer.Option(help="Runs of each point.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any spec key: goal.max_slowdown=5%.")
]
Attach = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME|PID", help="A GPU process that is the job's, although it is not started."),
]
AcceptChanges = Annotated[bool, typer.Option("--accept-changes", help="Go on although the driver changed.")]


def swept(params: list[str] | None) -> dict[str, list[Scalar]]:
    """The values that each --param gives."""
    from orchestrator.importing.recorded import scalar

    return {name: [scalar(word) for word in text.split(",")] for name, text in pairs("--param", params)}


@dataclass
class SpecFlags:
    """What plan, run and submit are told of the sweep."""

    words: list[str] | None
    clocks: str | None
    memory: str | None
    caps: str | None
    gpus: str | None
    params: list[str] | None
    builtin: str | None
    name: str | None
    repeats: int | None
    attach: list[str] | None
    settings: list[str] | None
    within: str | None = None
    max_slowdown: str | None = None

    def _keys(self, command: list[str]) -> list[tuple[str, Any]]:
        from orchestrator.importing.recorded import scalar
        from orchestrator.spec.building import toml_value

        given = {
            "sweep.graphics_mhz": self.clocks,
            "sweep.memory_mhz": self.memory,
            "sweep.power_limit_w": self.caps,
            "workload.builtin": self.builtin,
            "workload.command": command or None,
            "workload.attach": self.attach or None,
            "name": self.name,
            "repeats": self.repeats,
            "search.within": self.within,
            "goal.max_slowdown": self.max_slowdown,
            "gpus": [scalar(word.strip()) for word in self.gpus.split(",")] if self.gpus else None,
        }
        keys: list[tuple[str, Any]] = [(key, value) for key, value in given.items() if value is not None]
        keys += [(f"sweep.params.{name}", values) for name, values in swept(self.params).items()]
        return keys + [(key, toml_value(text)) for key, text in pairs("--set", self.settings)]

    def spec(self, simulate: str | None = None) -> "Spec":
        from orchestrator.spec.building import build_spec

        words = self.words or []
        command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
        files = words[: len(words) - len(command)]
        if len(files) > 1:
            raise InputError(f"Give one spec file, or put -- before a command: … -- {shlex.join(files)}")
        if not (files or command or self.builtin or simulate):
            raise InputError("Give a spec file, or a command after --. `sweepctl init` writes a starter spec.")
        fallback_name = self.builtin or (Path(command[0]).name if command else "replay")
        return build_spec(Path(files[0]) if files else None, self._keys(command), fallback_name)


def plan(
    words: Words = None, clocks: Clocks = None, memory: Memory = None, caps: Caps = None, gpus: Gpus = None,
    params: Params = None, builtin: Builtin = None, name: Name = None, repeats: Repeats = None, attach: Attach = None,
    settings: Settings = None, within: Within = None, max_slowdown: MaxSlowdown = None,
    simulate: Simulate = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Show what a sweep would do, changing nothing.

    \b
    sweepctl plan sweep.toml
    sweepctl plan --simulate v100 --clocks 600:max:200 --builtin gemm
    """
    flags = SpecFlags(
        words, clocks, memory, caps, gpus, params, builtin, name, repeats, attach, settings, within, max_slowdown
    )
    spec = flags.spec(simulate)
    from orchestrator.cli import planning
    from orchestrator.gpu import probe
    from orchestrator.spec.building import with_usable_gpus

    planning.show(spec if simulate else with_usable_gpus(spec, probe.survey), simulate, as_json)


def run(
    words: Words = None, clocks: Clocks = None, memory: Memory = None, caps: Caps = None, gpus: Gpus = None,
    params: Params = None, builtin: Builtin = None, name: Name = None, repeats: Repeats = None, attach: Attach = None,
    settings: Settings = None, within: Within = None, max_slowdown: MaxSlowdown = None,
    simulate: Simulate = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Run a sweep in this terminal. Ctrl-C pauses it.

    \b
    sweepctl run sweep.toml
    sweepctl run --within 10m -- python train.py
    sudo sweepctl run --clocks 900:max:105 --caps 300,400 -- python train.py
    sweepctl run -p batch=32,64 -- python train.py --batch {batch}
    sweepctl run --caps 300,400 --attach 'vllm*' -- python client.py
    """
    flags = SpecFlags(
        words, clocks, memory, caps, gpus, params, builtin, name, repeats, attach, settings, within, max_slowdown
    )
    spec = flags.spec(simulate)
    from orchestrator.cli import terminal
    from orchestrator.sweep.running import run_spec

    with terminal.watching() as observer:
        finished = run_spec(spec, simulate, observer)
    terminal.conclude(finished, as_json)


def submit(
    words: Words = None, clocks: Clocks = None, memory: Memory = None, caps: Caps = None, gpus: Gpus = None,
    params: Params = None, builtin: Builtin = None, name: Name = None, repeats: Repeats = None, attach: Attach = None,
    settings: Settings = None, within: Within = None, max_slowdown: MaxSlowdown = None,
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
    flags = SpecFlags(
        words, clocks, memory, caps, gpus, params, builtin, name, repeats, attach, settings, within, max_slowdown
    )
    spec = flags.spec()
    if slurm:
        from orchestrator.slurm import submitting

        jobs = submitting.submit_jobs(spec, nodes, sbatch)
        text = "\n".join(f"Slurm job {job.job} on {job.node}" for job in jobs)
        output.tell(as_json, {"jobs": [job._asdict() for job in jobs]}, text)
        return
    if nodes or sbatch:
        raise InputError("--nodes and --sbatch go with --slurm.")
    statuses, warnings = control.submit(spec)
    for warning in warnings:
        output.warn(warning)
    sweeps = [status.to_json() for status in statuses]
    ids = "\n".join(status.id for status in statuses)
    output.tell(as_json, sweeps[0] | {"sweeps": sweeps, "warnings": warnings}, ids)


def init(
    path: Annotated[Path, typer.Argument(help="The file to write; - for standard output.")] = Path("sweep.toml"),
    gpu: Annotated[str | None, typer.Option(metavar="N", help="The GPU to sweep, if not your first.")] = None,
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
    from orchestrator.gpu.allocation import usable
    from orchestrator.gpu.device import select
    from orchestrator.spec.starter import json_schema, starter
    from orchestrator.sweep.admission import canonical, gpus_of

    if schema:
        return output.emit(json_schema())
    present, _ = gpus_of(canonical(simulate), probe.survey)
    card = select(present, gpu or 0) if gpu or simulate else usable(present, None)[0]
    text = starter(card, chosen=gpu is not None)
    if str(path) == "-":
        if as_json:
            return output.emit({"spec": text})
        return output.say(text, fold=False)
    if path.exists():
        raise InputError(f"{path} exists already. Name another file: sweepctl init other.toml")
    with output.replacing(path) as file:
        file.write(text)
    flag = f" --simulate {shlex.quote(simulate)}" if simulate else ""
    message = f"Wrote {path}. Put your command in it, then: `sweepctl plan {shlex.quote(str(path))}{flag}`"
    return output.tell(as_json, {"path": str(path), "spec": text}, message)
