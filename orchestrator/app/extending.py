"""Extending a finished study: through the daemon, or here while the caller waits."""

from collections.abc import Mapping

from orchestrator.app import running
from orchestrator.app.allocation import usable
from orchestrator.app.control import unsupervised
from orchestrator.app.running import Finished, Observer
from orchestrator.app.submitting import context
from orchestrator.gpu import probe
from orchestrator.paths import Home
from orchestrator.processes import Identity
from orchestrator.records import Json
from orchestrator.results.sources import Remote, find_study
from orchestrator.scheduler import extending
from orchestrator.spec.extension import Additions
from orchestrator.spec.load import validate
from orchestrator.status import Status
from orchestrator.users import caller_name


def _warn_of_other_nodes(study: list[Status], here: list[str], observer: Observer) -> None:
    for status in study:
        if status.id not in here:
            observer.warn(f"{status.label} was measured on {status.host}. Extend it there.")


def extend(
    reference: str, additions: Json, env: Mapping[str, str], accept_changes: bool, observer: Observer
) -> list[Status] | Finished:
    """The statuses of sweeps that the daemon carries on or that lack nothing, or else how they ended when run here.

    `additions` has the keys of `Additions`, and `env` the values of the spec's `workload.env`.
    """
    validate(Additions, additions, "The extension")
    home = Home.find()
    source, study = find_study(reference, home)
    if isinstance(source, Remote):
        body = context(add=additions, workload_env=dict(env), accept_changes=accept_changes)
        answer = source.client.call("sweeps", reference, "extend", body=body, user=caller_name())
        statuses = [Status.from_json(status) for status in answer["sweeps"]]
        _warn_of_other_nodes(study, [status.id for status in statuses], observer)
        for warning in answer["warnings"]:
            observer.warn(warning)
        return statuses

    foreground, tickets = unsupervised(home, study)
    caller, config, store = Identity.of_caller(), foreground.supervisor.site.config, foreground.queue.store
    _warn_of_other_nodes(study, [ticket.id for ticket in tickets], observer)
    reopened = []
    for ticket in tickets:
        extending.check_extendable(ticket, caller.uid)
        present = [] if ticket.simulate else probe.survey(config.driver_timeout_s)
        if not ticket.simulate:
            usable(present, list(ticket.uuids))
        recorded_spec = store.sweep(ticket.id).spec
        wish = extending.wish_for(ticket, recorded_spec, additions, dict(env), present, accept_changes)
        reopening = extending.preflight(wish, config, for_daemon=False)
        for warning in reopening.warnings:
            observer.warn(warning)
        if reopening.draft.runs:
            reopened.append(extending.reopened(ticket, reopening, recorded_spec, caller))
    if not reopened:
        return [ticket.status() for ticket in tickets]
    running.refuse_if_locked(gpu for ticket in reopened if not ticket.simulate for gpu in ticket.gpus)
    return running.supervise(foreground, reopened, observer)
