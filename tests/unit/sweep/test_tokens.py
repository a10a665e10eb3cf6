import pytest

from orchestrator.job.numbers import Units
from orchestrator.spec.workload import Workload
from orchestrator.sweep import metrics
from orchestrator.sweep.metrics import Output, extract

JOB = Workload.model_validate({"command": "job"})
OLLAMA = """total duration:       4.9s
prompt eval count:    18 token(s)
prompt eval rate:     294.38 tokens/s
eval count:           500 token(s)
eval duration:        4.8s
eval rate:            104.06 tokens/s
"""
LLAMA = """common_perf_print: prompt eval time =      61.10 ms /    18 tokens (    3.39 ms per token,   294.60 tokens per second)
common_perf_print:        eval time =    4800.00 ms /   500 runs   (    9.60 ms per token,   104.06 tokens per second)
"""  # noqa: E501


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (OLLAMA, {"tokens_per_s": 104.06}),
        (LLAMA, {"tokens_per_s": 104.06}),
        ("[ Prompt: 47.6 t/s | Generation: 5.2 t/s ]", {"tokens_per_s": 5.2}),
        (2 * OLLAMA, {"tokens": 1000}),
        (3 * LLAMA, {"tokens": 1500}),
        ('{"done":true,"prompt_eval_count":18,"eval_count":290}', {"tokens": 290}),
    ],
)
def test_one_answer_gives_its_rate_and_several_their_tokens(output, expected):
    workload = metrics.with_tokens(JOB, metrics.recognised(JOB, output))
    assert extract(workload.metrics, [Output(output)], Units()).values == expected
    assert [workload.rate or workload.work] == list(expected)


def test_a_spec_that_counts_its_own_work_is_left_alone():
    own = Workload.model_validate({"command": "job", "metrics": {"n": {"regex": "(1)"}}, "work": "n"})
    assert metrics.recognised(own, OLLAMA) is None and metrics.recognised(JOB, "eval loss: 3") is None
