"""Modelled jobs for the tuner, in virtual time, that know their true slowdown and saving."""

import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from statistics import fmean, quantiles
from typing import NamedTuple

import numpy as np

from orchestrator.gpu.device import Activity
from orchestrator.gpu.simulated.cards import CARDS, Load
from orchestrator.records import Setting
from orchestrator.tuning.records import HostActivity, Observation, Peers

SIGN_S = (0.08, 0.14)
"""How long new work takes to show in the power, and then to be polled."""
REFRESH_S = 0.1
"""The energy counter moves only this often."""
AS_FOUND = Setting()
COMPUTING = HostActivity(cpu_share=1.0, listens=False)
"""As CUDA's default has it: the host computes, or spins while it waits for the GPU."""


class Response(NamedTuple):
    """One kind of work at one setting."""

    pace: float
    """1 at the baseline."""
    power_w: float
    clock_mhz: float
    counters: Activity
    memory_util_pct: float
    gpu_util_pct: float | None = None
    """Where it is not the engine's busy share."""


class Stage(NamedTuple):
    respond: Callable[[Setting], Response]
    baseline_s: float
    """Its amount of work, as the time that it takes at the baseline."""
    counted: bool = True
    """Whether its steps are reported, in a job that reports any."""


def modelled(card_name, load, pipes=(14.0, 13.0, 2.0)):
    """Work on a simulated card. `pipes` is its integer, tensor and FP32 activity at the baseline."""
    card = CARDS[card_name]

    def operate(setting):
        clock_mhz = setting.graphics_mhz or card.graphics_mhz[-1]
        return card.operate(load, clock_mhz, card.memory_mhz[0], setting.power_limit_w or card.limits_w[1])

    found = operate(AS_FOUND)

    @cache
    def respond(setting):
        now = operate(setting)
        pace, busy = found.time_s / now.time_s, 1 - load.fixed_s / now.time_s
        integer, tensor, fp32 = (pipe * pace * found.graphics_mhz / now.graphics_mhz for pipe in pipes)
        dram = 90 * load.memory_s / now.time_s
        counters = Activity(100 * busy, 92 * busy, dram, 50 * busy, integer, tensor, 0.0, fp32, 0.0)
        return Response(pace, now.power_w, now.graphics_mhz, counters, min(100, 1.3 * dram))

    return respond


def idle(card_name):
    card = CARDS[card_name]

    @cache
    def respond(setting):
        clock_mhz = setting.graphics_mhz or card.graphics_mhz[-1]
        return Response(1.0, card.idle_w(clock_mhz), clock_mhz, Activity(*[0.0] * 9), 0.0)

    return respond


COMPUTE = modelled("h100", Load(1.0, 0.3, 0.03, 0.55))
MEMORY = modelled("h100", Load(0.5, 1.0, 0.02, 0.3), pipes=(3.0, 0.0, 1.0))
IDLE = idle("h100")


@dataclass
class Job:
    """Runs its stages once. Noise is a function of time alone, and the truth is what the same work would have taken."""

    stages: list[Stage]
    seed: int = 0
    period_s: float = 0.5
    scatter: float = 0.02
    """Of a counter, from one observation to the next."""
    drift: float = 0.01
    drift_s: float = 30.0
    """The pace wanders by `drift` and forgets over `drift_s`. Power follows it by half."""
    step_s: float | None = None
    """It reports each step of this length. None is a silent job."""
    awaits_work: bool = False
    """Whether the next observation ends at the first sign of work."""
    has_counters: bool = True
    switch_s: float = 0.05
    """A new setting takes effect this long after it is asked for."""
    host: HostActivity = COMPUTING
    distort: Callable[[Observation, float], Observation] | None = None
    """What is wrong with its readings. It takes an honest observation and the true pace."""
    time_s: float = 0.0
    energy_j: float = 0.0
    baseline_s: float = 0.0
    baseline_j: float = 0.0
    settings: list[Setting] = field(default_factory=lambda: [AS_FOUND])

    def __post_init__(self):
        self.random = random.Random(self.seed)
        self._stage, self._left_s = 0, self.stages[0].baseline_s
        self._wander = self.random.gauss(0, self.drift)
        self.steps = self.counted_s = self._unshown_j = self._switching_s = 0.0
        self._in_force = AS_FOUND

    @property
    def finished(self):
        return self._stage == len(self.stages)

    @property
    def slowdown_pct(self):
        return 100 * (self.time_s / self.baseline_s - 1)

    @property
    def saving_pct(self):
        return 100 * (1 - self.energy_j / self.baseline_j)

    def disturbance(self, duration_s):
        """Factors on the pace, the power and the counters for the next observation."""
        kept = math.exp(-duration_s / self.drift_s)
        self._wander = kept * self._wander + self.random.gauss(0, self.drift * math.sqrt(1 - kept**2))
        speed = math.exp(self._wander)
        return speed, math.sqrt(speed), speed * (1 + self.random.gauss(0, self.scatter))

    def _pieces(self, setting, duration_s, speed):
        """Stretches of one stage at one setting."""
        if setting is not self.settings[-1] and setting != self.settings[-1]:
            self.settings.append(setting)
            self._switching_s = self.switch_s
        early_s = min(self._switching_s, duration_s)
        spans = [(self._in_force, early_s), (setting, duration_s - early_s)]
        self._switching_s -= early_s
        if not self._switching_s:
            self._in_force = setting
        for in_force, left_s in spans:
            while left_s > 1e-9 and not self.finished:
                stage = self.stages[self._stage]
                response = stage.respond(in_force)
                piece_s = min(left_s, self._left_s / (response.pace * speed))
                yield stage, response, piece_s
                left_s -= piece_s
                self._left_s -= piece_s * response.pace * speed
                if self._left_s < 1e-9:
                    self._stage += 1
                    self._left_s = 0.0 if self.finished else self.stages[self._stage].baseline_s

    def _idle_s(self, most_s):
        """How long it is until there is work, if that is less than `most_s`."""
        idle_s, stage, left_s = 0.0, self._stage, self._left_s
        while idle_s < most_s and stage < len(self.stages):
            if self.stages[stage].respond(AS_FOUND).counters.graphics_pct >= 0.5:
                return idle_s
            idle_s, stage = idle_s + left_s, stage + 1
            left_s = self.stages[stage].baseline_s if stage < len(self.stages) else 0.0
        return math.inf

    def advance(self, setting):
        duration_s = self.period_s * self.random.uniform(1.0, 1.06)
        speed, draw, shown = self.disturbance(duration_s)
        stirred = (
            self.awaits_work
            and (sign_s := self._idle_s(duration_s) / speed + self.random.uniform(*SIGN_S)) < duration_s
        )
        duration_s = sign_s if stirred else duration_s
        start_s, start_j, steps, reported_s = self.time_s, self.energy_j, int(self.steps), None
        sums, memory_util, gpu_util, clock, start_baseline_s = [0.0] * 9, 0.0, 0.0, 0.0, self.baseline_s
        for stage, response, piece_s in self._pieces(setting, duration_s, speed):
            gpu_util += piece_s * (response.gpu_util_pct or response.counters.graphics_pct)
            clock += piece_s * response.clock_mhz
            self.time_s += piece_s
            self.energy_j += piece_s * response.power_w * draw
            self.baseline_s += piece_s * response.pace
            self.baseline_j += piece_s * response.pace * stage.respond(AS_FOUND).power_w * draw
            sums = [total + piece_s * (value or 0.0) for total, value in zip(sums, response.counters, strict=True)]
            memory_util += piece_s * response.memory_util_pct
            if self.step_s and stage.counted:
                rate = response.pace * speed / self.step_s
                self.steps += piece_s * rate
                self.counted_s += piece_s
                if self.steps % 1 < piece_s * rate:
                    reported_s = self.time_s - self.steps % 1 / rate
        scale = shown / (self.time_s - start_s)
        counters = Activity(*[total * scale for total in sums])
        unshown_j, self._unshown_j = self._unshown_j, self.time_s % REFRESH_S * response.power_w * draw
        seen = Observation(
            start_s,
            self.time_s,
            max(0.0, self.energy_j - start_j + unshown_j - self._unshown_j),
            setting,
            clock / (self.time_s - start_s),
            counters if self.has_counters else Activity(),
            min(100, round(memory_util * scale)),
            min(100, round(gpu_util / (self.time_s - start_s))),
            int(self.steps) - steps if self.step_s else None,
            reported_s and reported_s + abs(self.random.gauss(0, 0.003)),
            last_mhz=response.clock_mhz,
            host=self.host,
            stirred=stirred,
        )
        return self.distort(seen, (self.baseline_s - start_baseline_s) / seen.duration_s) if self.distort else seen

    def run(self, decide):
        """`decide` takes an observation and gives the next setting."""
        setting = AS_FOUND
        while not self.finished:
            setting = decide(self.advance(setting))
        return self

    def tuned_by(self, tuner):
        """It is observed as often as the tuner asks."""

        def decide(seen):
            setting = tuner.observe(seen).setting
            self.period_s, self.awaits_work = tuner.period_s, tuner.awaits_work
            return setting

        return self.run(decide)


class Server:
    """One queue, served in order. The truth is the same requests served at the baseline.

    Its host is `sleeping` between requests with no socket, as a plain script does, `spinning` while the GPU works,
    or `polling` all the time beside a socket. A `notebook` spins, and is known to be one.
    """

    def __init__(
        self, respond, rest, arrivals_s, services_s, seed=0, host="sleeping", tells_latency=False, switch_s=0.05
    ):
        self._respond, self._rest, self._host, self._tells_latency = respond, rest, host, tells_latency
        self._requests = list(zip(arrivals_s, services_s, strict=True))
        self._left_s = self._requests[0][1]
        self.random = random.Random(seed)
        self.latencies_s = []
        self.time_s = self.energy_j = self.idle_s = self.idle_j = 0.0
        self.period_s, self.awaits_work = 0.5, False
        self._in_force = self._asked = AS_FOUND
        self._switch_s, self._due_s = switch_s, 0.0

    @property
    def finished(self):
        return len(self.latencies_s) == len(self._requests)

    @cached_property
    def baseline_latencies_s(self):
        latencies_s, free_s = [], 0.0
        for arrival_s, service_s in self._requests:
            free_s = max(free_s, arrival_s) + service_s
            latencies_s.append(free_s - arrival_s)
        return latencies_s

    @property
    def slowdown_pct(self):
        return 100 * (sum(self.latencies_s) / sum(self.baseline_latencies_s) - 1)

    @property
    def p99_slowdown_pct(self):
        p99, baseline_p99 = (quantiles(each, n=100)[-1] for each in (self.latencies_s, self.baseline_latencies_s))
        return 100 * (p99 / baseline_p99 - 1)

    @property
    def saving_pct(self):
        busy_s = sum(service_s for _, service_s in self._requests)
        idle_j = (self.time_s - busy_s) * self._rest(AS_FOUND).power_w
        return 100 * (1 - self.energy_j / (busy_s * self._respond(AS_FOUND).power_w + idle_j))

    def _serve(self, pace, end_s):
        """The time for which it worked until then."""
        busy_s = 0.0
        while not self.finished and (arrival_s := self._requests[len(self.latencies_s)][0]) < end_s:
            self.time_s = max(self.time_s, arrival_s)
            piece_s = min(self._left_s / pace, end_s - self.time_s)
            self.time_s, busy_s, self._left_s = self.time_s + piece_s, busy_s + piece_s, self._left_s - piece_s * pace
            if self._left_s > 1e-9:
                break
            self.latencies_s.append(self.time_s - arrival_s)
            self._left_s = 0.0 if self.finished else self._requests[len(self.latencies_s)][1]
        self.time_s = end_s
        return busy_s

    def advance(self, setting):
        if setting != self._asked:
            self._asked, self._due_s = setting, self.time_s + self._switch_s
        start_s, start_j, served = self.time_s, self.energy_j, len(self.latencies_s)
        end_s = start_s + self.period_s * self.random.uniform(1.0, 1.06)
        stirred = (
            self.awaits_work
            and (sign_s := max(start_s, self._requests[served][0]) + self.random.uniform(*SIGN_S)) < end_s
        )
        end_s = sign_s if stirred else end_s
        sums = np.zeros(12)
        for until_s in (min(max(self._due_s, start_s), end_s), end_s):
            self._in_force = setting if self.time_s >= self._due_s else self._in_force
            if (piece_s := until_s - self.time_s) > 0:
                response, rest = self._respond(self._in_force), self._rest(self._in_force)
                busy_s = self._serve(response.pace, until_s)
                idle_s = piece_s - busy_s
                self.energy_j += busy_s * response.power_w + idle_s * rest.power_w
                self.idle_s, self.idle_j = self.idle_s + idle_s, self.idle_j + idle_s * rest.power_w
                sums += busy_s * np.array([1, response.clock_mhz, response.memory_util_pct, *response.counters])
                sums[1] += idle_s * rest.clock_mhz
        busy, clock_mhz, memory_util_pct, graphics_pct, *others = (sums / (end_s - start_s)).tolist()
        shown, finished = self.random.gauss(1, 0.01), self.latencies_s[served:]
        cpu_share = {"sleeping": 0.02, "polling": 1.0}.get(self._host, busy)
        return Observation(
            start_s,
            self.time_s,
            self.energy_j - start_j,
            setting,
            clock_mhz,
            Activity(graphics_pct, *(shown * pct for pct in others)),
            round(memory_util_pct),
            round(graphics_pct),
            stirred=stirred,
            last_mhz=rest.clock_mhz if busy < 1 else response.clock_mhz,
            work=len(finished) if self._tells_latency else None,
            latency_s=fmean(finished) if finished and self._tells_latency else None,
            host=HostActivity(cpu_share, listens=self._host == "polling", is_notebook=self._host == "notebook"),
        )

    run = Job.run
    tuned_by = Job.tuned_by


def arrivals(rng, load, service_s, until_s, burst=1, burst_load=1.0):
    """At random. In bursts, about `burst` requests come together, at a rate that would take `burst_load` of the GPU."""
    times_s, count = [], round(load * until_s / service_s)
    while len(times_s) < count:
        at_s = rng.uniform(0, until_s)
        for _ in range(min(rng.randint(1, 2 * burst - 1), count - len(times_s))):
            times_s.append(at_s)
            at_s += rng.expovariate(burst_load / service_s)
    return sorted(times_s)


class Ranks:
    """GPUs that finish every step together, each watched by a tuner of its own that starts at its own time.

    `shares` is each rank's part of the work against the largest. A waiting rank spins in a kernel, or else sleeps.
    """

    TICK_S = 0.1
    scatter = 0.02
    """Of a counter, from one observation to the next."""

    def __init__(self, respond, rest, baseline_s, starts_s, shares, seed=0, spins=True, peers=Peers.SCHEDULED):
        self._respond, self._rest, self._left_s = respond, rest, baseline_s
        self._starts_s, self._shares, self._spins = starts_s, shares, spins
        self.random = random.Random(seed)
        self._host = HostActivity(1.0 if spins else 0.02, False, peers, self.random.uniform(0, 1e6))
        self.switch_ticks = [self.random.randint(1, 5) for _ in shares]
        self.times_s = [0.0 for _ in shares]
        self.energies_j = [0.0 for _ in shares]
        self._lost_s = 0.0
        self._baseline_j = [0.0 for _ in shares]
        self._shown = cache(self._shown_under)

    def slowdown_pct(self, rank):
        return 100 * (self.times_s[rank] / (self.times_s[rank] - self._lost_s) - 1)

    def saving_pct(self, rank):
        return 100 * (1 - self.energies_j[rank] / self._baseline_j[rank])

    def _shown_under(self, settings):
        """The job's pace, and for each rank its power, clock and counters."""
        responses = [self._respond(setting) for setting in settings]
        pace = min(response.pace / share for response, share in zip(responses, self._shares, strict=True))
        rows = []
        for setting, response, share in zip(settings, responses, self._shares, strict=True):
            working = pace * share / response.pace
            counters = [working * pct for pct in response.counters]
            if self._spins:
                counters[0] += 100 * (1 - working)
                counters[1] += 10 * (1 - working)
            power_w = working * response.power_w + (1 - working) * self._rest(setting).power_w
            rows.append((power_w, response.clock_mhz, *counters))
        return pace, np.array(rows)

    def tuned_by(self, tuners):
        count, begins_s = len(tuners), max(self._starts_s)
        asked, in_force, due = [AS_FOUND] * count, [AS_FOUND] * count, [0] * count
        resting = np.array([(self._rest(AS_FOUND).power_w, self._rest(AS_FOUND).clock_mhz, *[0.0] * 9)] * count)
        found_w = self._shown((AS_FOUND,) * count)[1][:, 0]
        first = [round(start_s / self.TICK_S) for start_s in self._starts_s]
        since, until = list(first), [tick + 5 for tick in first]
        sums, energies_j, baseline_j = np.zeros((count, 11)), np.zeros(count), np.zeros(count)
        tick, wander = min(first), 0.0
        while self._left_s > 0:
            following = min(at for at in (*until, *due, *first) if at > tick)
            piece_s, started = (following - tick) * self.TICK_S, np.array(first) <= tick
            pace, rows, worked = 1.0, resting, tick * self.TICK_S >= begins_s
            if worked:
                wander += self.random.gauss(0, 0.01 * math.sqrt(piece_s / 15)) - wander * piece_s / 30
                pace, rows = self._shown(tuple(in_force))
                self._left_s -= piece_s * pace * math.exp(wander)
                self._lost_s += piece_s * (1 - pace)
                rows = rows * np.array([1.0] * 4 + [math.exp(wander)] * 7)
            sums += piece_s * rows * started[:, None]
            energies_j += piece_s * rows[:, 0] * started
            baseline_j += piece_s * pace * (found_w if worked else rows[:, 0]) * started
            tick = following
            for rank, tuner in enumerate(tuners):
                if due[rank] == tick:
                    in_force[rank] = asked[rank]
                if until[rank] == tick:
                    seen = self._observation(since[rank], tick, sums[rank].tolist(), asked[rank], float(rows[rank, 1]))
                    if (setting := tuner.observe(seen).setting) != asked[rank]:
                        asked[rank], due[rank] = setting, tick + self.switch_ticks[rank]
                    sums[rank], since[rank] = 0.0, tick
                    until[rank] = tick + max(1, round(tuner.period_s / self.TICK_S))
        self.times_s = [(tick - start) * self.TICK_S for start in first]
        self.energies_j, self._baseline_j = energies_j.tolist(), baseline_j.tolist()
        return self

    def _observation(self, start, end, sums, setting, last_mhz):
        duration_s, scatter = (end - start) * self.TICK_S, self.random.gauss(1, self.scatter)
        energy_j, clock, busy, *others = sums
        counters = Activity(busy / duration_s, *(scatter * total / duration_s for total in others))
        return Observation(
            start * self.TICK_S,
            end * self.TICK_S,
            energy_j,
            setting,
            clock / duration_s,
            counters,
            gpu_util_pct=round(busy / duration_s),
            last_mhz=last_mhz,
            host=self._host,
        )

    def best_fixed_pct(self, settings, limit_pct):
        """The greatest saving of any one setting on every rank, within the limit."""
        shown = [self._shown((setting,) * len(self._shares)) for setting in (AS_FOUND, *settings)]
        energies = [rows[:, 0].sum() / pace for pace, rows in shown if 1 / pace <= 1 + limit_pct / 100]
        return 100 * (1 - min(energies) / energies[0])


def at_fixed(stages, setting):
    """The slowdown and the saving of one setting throughout, in percent."""
    times = [stage.baseline_s / stage.respond(setting).pace for stage in stages]
    energy_j = sum(time_s * stage.respond(setting).power_w for time_s, stage in zip(times, stages, strict=True))
    baseline_j = sum(stage.baseline_s * stage.respond(AS_FOUND).power_w for stage in stages)
    return 100 * (sum(times) / sum(stage.baseline_s for stage in stages) - 1), 100 * (1 - energy_j / baseline_j)


def best_fixed_pct(stages, settings, limit_pct):
    """The greatest saving of any one setting within the limit."""
    times_s = Counter()
    for stage in stages:
        times_s[stage.respond] += stage.baseline_s
    results = [at_fixed([Stage(*kind) for kind in times_s.items()], setting) for setting in (AS_FOUND, *settings)]
    return max(saving for slowdown, saving in results if slowdown <= limit_pct)
