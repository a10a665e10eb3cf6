from types import SimpleNamespace

from workloads.base import Cost, Param
from workloads.data import Source
from workloads.pipeline import Arrays, Buffers, Pipeline
from workloads.schedule import Step, read, write

RATE, VOLATILITY = 0.03, 0.25
RANGES = {"spot": (20, 100), "strike": (20, 100), "years": (0.25, 5)}


class BlackScholes(Pipeline):
    """European call and put prices for independent batches of options."""

    PARAMS = {"n": Param(1 << 20, "options in a batch"), "batches": Param(10, "independent batches", high=256)}

    def buffers(self) -> Buffers:
        return dict.fromkeys((*RANGES, "call", "put"), ((self.p.batches, self.p.n), "float32"))

    def inputs(self, source: Source) -> Arrays:
        return {name: source.uniform((self.p.batches, self.p.n), *bounds) for name, bounds in RANGES.items()}

    def steps(self) -> list[Step]:
        def batch(k: int) -> Step:
            arrays = (*(read(name, k) for name in RANGES), write("call", k), write("put", k))
            return Step("price", (*arrays, RATE, VOLATILITY, self.p.n), max(2, self.p.n // 4))

        return [batch(k) for k in range(self.p.batches)]

    def reference(self, lib: SimpleNamespace, data: Arrays) -> Arrays:
        xp = lib.xp
        spot, strike, years = (data[name] for name in RANGES)
        spread = VOLATILITY * xp.sqrt(years)
        d1 = (xp.log(spot / strike) + (RATE + VOLATILITY**2 / 2) * years) / spread
        discounted = strike * xp.exp(-RATE * years)
        call = spot * lib.special.ndtr(d1) - discounted * lib.special.ndtr(d1 - spread)
        return {"call": call, "put": call - spot + discounted}

    def work(self) -> Cost:
        options = self.p.n * self.p.batches
        return Cost(50 * options, 20 * options)
