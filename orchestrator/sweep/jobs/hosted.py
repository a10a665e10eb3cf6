"""What every job made of real processes does around its measurement."""

from orchestrator.errors import RunFailure
from orchestrator.sweep.jobs.host import JobHost, Values
from orchestrator.sweep.jobs.job import Job, RunRequest


class HostedJob(Job):
    def __init__(self, host: JobHost, seed: int) -> None:
        self.host = host
        self.workload = host.workload
        self.meter = host.meter
        self._seed = seed
        self._set_up_with: Values | None = None

    def lasting_values(self, request: RunRequest) -> Values:
        """Placeholders for a process that outlives one run, and so must not see a run's own seed or folder."""
        return self.host.values(request._replace(name="shared", seed=self._seed))

    def prepare(self, request: RunRequest) -> None:
        if self._set_up_with is None:
            self.host.run("the setup command", self.workload.setup, self.lasting_values(request))
            self._set_up_with = self.lasting_values(request)
        self.start(request)
        self.host.run("the before_run command", self.workload.before_run, self.host.values(request))

    def start(self, request: RunRequest) -> None:
        """Bring up whatever stays running between runs."""

    def finish(self, request: RunRequest) -> None:
        self._tidy("the after_run command", self.workload.after_run, self.host.values(request))

    def _tidy(self, label: str, argv: list[str] | None, values: Values) -> None:
        try:
            self.host.run(label, argv, values)
        except RunFailure as failure:  # the measurement is already made
            self.host.log(str(failure))

    def abort(self) -> None:
        for child in list(self.host.children):
            child.stop()

    def close(self) -> None:
        self.abort()
        if self._set_up_with is not None:
            self._tidy("the teardown command", self.workload.teardown, self._set_up_with)
