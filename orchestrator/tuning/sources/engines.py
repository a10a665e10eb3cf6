"""What the inference servers that are known call the figures on their Prometheus pages."""

from typing import NamedTuple

LATENCIES = ("ttft", "itl", "e2e")
"""The time to the first token, between tokens, and of the whole request."""


class Engine(NamedTuple):
    """Where there are several names, the first that the page has is used."""

    name: str = ""
    prefix: str = ""
    work: tuple[str, ...] = ()
    prompt_tokens: tuple[str, ...] = ()
    requests: tuple[str, ...] = ()
    waiting: tuple[str, ...] = ()
    running: tuple[str, ...] = ()
    ttft: tuple[str, ...] = ()
    itl: tuple[str, ...] = ()
    e2e: tuple[str, ...] = ()
    work_is_tokens: bool = True

    def names_for(self, metric: str) -> tuple[str, ...]:
        return getattr(self, metric) if metric in LATENCIES else (metric,)


UNKNOWN = Engine(work_is_tokens=False)
ENGINES = (
    Engine(
        "vLLM",
        "vllm:",
        work=("vllm:generation_tokens_total",),
        prompt_tokens=("vllm:prompt_tokens_total",),
        requests=("vllm:request_success_total",),
        waiting=("vllm:num_requests_waiting",),
        running=("vllm:num_requests_running",),
        ttft=("vllm:time_to_first_token_seconds",),
        itl=("vllm:inter_token_latency_seconds", "vllm:time_per_output_token_seconds"),
        e2e=("vllm:e2e_request_latency_seconds",),
    ),
    Engine(
        "SGLang",
        "sglang:",
        work=("sglang:realtime_tokens_total{decode}", "sglang:generation_tokens_total"),
        prompt_tokens=("sglang:realtime_tokens_total{prefill_compute}", "sglang:prompt_tokens_total"),
        requests=("sglang:num_requests_total",),
        waiting=("sglang:num_queue_reqs",),
        running=("sglang:num_running_reqs",),
        ttft=("sglang:time_to_first_token_seconds",),
        itl=("sglang:inter_token_latency_seconds", "sglang:time_per_output_token_seconds"),
        e2e=("sglang:e2e_request_latency_seconds",),
    ),
    Engine(
        "TGI",
        "tgi_",
        work=("tgi_request_generated_tokens_sum",),
        prompt_tokens=("tgi_request_input_length_sum",),
        requests=("tgi_request_success", "tgi_request_duration_count"),
        waiting=("tgi_queue_size",),
        running=("tgi_batch_current_size",),
        itl=("tgi_request_mean_time_per_token_duration",),
        e2e=("tgi_request_duration",),
    ),
    Engine(
        "llama.cpp",
        "llamacpp:",
        work=("llamacpp:tokens_predicted_total",),
        prompt_tokens=("llamacpp:prompt_tokens_total",),
        waiting=("llamacpp:requests_deferred",),
        running=("llamacpp:requests_processing",),
        itl=("llamacpp:tokens_predicted_seconds_total",),
    ),
    Engine(
        "Triton",
        "nv_inference_",
        work=("nv_inference_count",),
        requests=("nv_inference_request_success",),
        waiting=("nv_inference_pending_request_count",),
        ttft=("nv_inference_first_response_histogram_ms",),
        e2e=("nv_inference_request_duration_us",),
        work_is_tokens=False,
    ),
)


def engine_of(page: str) -> Engine:
    """SGLang once spelt its prefix with an underscore, and a proxy may do so to any."""
    spellings = ((engine, f"\n{engine.prefix}") for engine in ENGINES)
    return next((engine for engine, start in spellings if start in page or start.replace(":", "_") in page), UNKNOWN)
