"""Handing a sweep to the daemon."""

import os
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.daemon.client import Client
from orchestrator.records import Json
from orchestrator.status import Status

if TYPE_CHECKING:
    from orchestrator.spec.model import Spec


class Submitted(NamedTuple):
    statuses: list[Status]
    warnings: list[str]


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def context(**more: Any) -> Json:
    """Where and how the daemon is to run things for us. Who we are, it learns from the kernel."""
    from orchestrator.processes import Identity

    caller = Identity.of_caller()
    env = {name: value for name, value in caller.env.items() if name and _is_unicode(name + value)}
    run_as = {"uid": caller.uid, "gid": caller.gid, "groups": caller.groups} if caller.uid != os.geteuid() else None
    return {"cwd": caller.cwd, "env": env, "umask": caller.umask, "run_as": run_as, **more}


def submit(client: Client, spec: "Spec", **more: Any) -> Submitted:
    from orchestrator.app.allocation import with_usable_gpus
    from orchestrator.app.programs import check_programs
    from orchestrator.gpu import probe

    if not client.call("ping")["simulate"]:
        check_programs(spec)
        spec = with_usable_gpus(spec, probe.survey)
    answer = client.call("sweeps", body=context(spec=spec.to_json(), **more))
    return Submitted([Status.from_json(status) for status in answer["sweeps"]], answer["warnings"])
