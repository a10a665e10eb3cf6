"""Tickets as a submission to a simulated daemon makes them."""

from orchestrator.processes import Identity
from orchestrator.spec.model import Spec
from orchestrator.spec.policy import Config
from orchestrator.sweep import admission
from orchestrator.validation import validate


def tickets_of(spool, key=None, foreground=False, **keys):
    spec = validate(Spec, {"name": "test", "workload": {"command": ["job"], "env": {"KEY": "hunter2"}}} | keys)
    study = admission.preflight(spec, "h100", list, validate(Config, {}), for_daemon=True)
    identity = Identity(1000, 1000, [1000], "/", {"TOKEN": "hunter2"})
    return admission.make_tickets(study, identity, spool, foreground, key, None)
