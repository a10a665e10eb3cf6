from types import SimpleNamespace

import numpy as np

from workloads.base import Cost, Param
from workloads.data import Array, Source
from workloads.pipeline import Arrays, Buffers, Pipeline
from workloads.schedule import Step, read, write
from workloads.source import Defines

MODELS = ("bayes", "ridge")


class Ensemble(Pipeline):
    """Naive Bayes and ridge classifiers side by side, a softmax each, and an arg-max vote."""

    PARAMS = {
        "n": Param(1 << 20, "rows to classify"),
        "features": Param(64, "features in a row", high=512),
        "classes": Param(10, "classes", low=2, high=16),
    }

    @property
    def _rows(self) -> int:
        """A thread's share. Loads of two rows are the fastest, but in an odd number of rows they are not aligned."""
        return 1 if self.p.n % 2 else 2

    def defines(self) -> Defines:
        return {"FEATURES": self.p.features, "CLASSES": self.p.classes, "ROWS": self._rows}

    def buffers(self) -> Buffers:
        n, features, classes = self.p.n, self.p.features, self.p.classes
        buffers: Buffers = {"x": ((features, n), "float32"), "label": ((n,), "int32"), "confidence": ((n,), "float32")}
        for model in MODELS:
            buffers[f"{model}_weights"] = ((features, classes), "float32")
            buffers |= {f"{model}_bias": ((classes,), "float32"), model: ((classes, n), "float32")}
        return buffers

    def inputs(self, source: Source) -> Arrays:
        """Multinomial naive Bayes is linear in the log probabilities of its features."""
        shape = (self.p.features, self.p.classes)
        likelihood, prior = source.uniform(shape, 0.2, 1), source.uniform(shape[1], 0.5, 1)
        return {
            "x": source.uniform((self.p.features, self.p.n)),
            "bayes_weights": np.log(likelihood / likelihood.sum(axis=0)),
            "bayes_bias": np.log(prior / prior.sum()),
            "ridge_weights": source.uniform(shape, -0.5, 0.5),
            "ridge_bias": source.uniform(shape[1], -0.5, 0.5),
        }

    def steps(self) -> list[Step]:
        n = self.p.n
        threads, flops = max(2, n // self._rows), self.work().flops / len(MODELS)
        scores = [
            Step("classify", (read("x"), read(f"{m}_weights"), read(f"{m}_bias"), write(m), n), threads, flops)
            for m in MODELS
        ]
        return [*scores, Step("vote", (*map(read, MODELS), write("label"), write("confidence"), n), max(2, n))]

    def reference(self, lib: SimpleNamespace, data: Arrays) -> Arrays:
        votes: Array = 0
        for model in MODELS:
            scores = data[f"{model}_weights"].T @ data["x"] + data[f"{model}_bias"][:, None]
            odds = lib.xp.exp(scores - scores.max(axis=0))
            votes = votes + odds / odds.sum(axis=0)
        return {"label": votes.argmax(axis=0), "confidence": votes.max(axis=0) / 2}

    def work(self) -> Cost:
        n, features, classes = self.p.n, self.p.features, self.p.classes
        return Cost(n * classes * (4 * features + 10), n * (4 * features + 8))
