"""Counts each reply as it ends: in the metrics, on the status page, in its trace and in its log line."""

import time
from collections import Counter
from dataclasses import asdict

from kvrelay_router import histograms, metrics
from kvrelay_router.call import ApiCall, milliseconds
from kvrelay_router.histograms import Histogram
from kvrelay_router.latencies import Latencies, Timing
from kvrelay_router.reply import Reply
from kvrelay_router.request import RequestState
from kvrelay_router.request_trace import RequestTrace

# By their names after "vllm:". As in vLLM, each prompt of a call counts as a request.
REQUEST_HISTOGRAMS = {
    "e2e_request_latency_seconds": (histograms.REQUEST_S, "From arrival to the last token."),
    "request_queue_time_seconds": (histograms.REQUEST_S, "Waiting, in the router and then on a worker."),
    "request_prefill_time_seconds": (histograms.REQUEST_S, "From a worker's admission to the first token."),
    "request_decode_time_seconds": (histograms.REQUEST_S, "From the first token to the last."),
    "request_inference_time_seconds": (histograms.REQUEST_S, "From a worker's admission to the last token."),
    "request_time_per_output_token_seconds": (histograms.TOKEN_GAP_S, "A request's mean, after its first."),
    "request_prompt_tokens": (histograms.TOKENS, "The length of the prompt."),
    "request_prefill_kv_computed_tokens": (histograms.TOKENS, "Prompt tokens that no cache had."),
    "request_generation_tokens": (histograms.TOKENS, "The length of each choice."),
    "request_max_num_generation_tokens": (histograms.TOKENS, "The length of the longest choice."),
    "request_params_max_tokens": (histograms.TOKENS, "The max_tokens of the request."),
    "request_params_n": (histograms.CHOICES, "The n of the request."),
}


class Accounting:
    def __init__(self) -> None:
        self.latencies = Latencies()
        self.histograms = {name: Histogram(bounds) for name, (bounds, _) in REQUEST_HISTOGRAMS.items()}
        self.finish_reasons = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))

    def record(self, call: ApiCall, reply: Reply, num_resumed: int, trace: RequestTrace | None) -> int:
        """Returns the tokens that were generated. `num_resumed` others came from another router."""
        usage, requests, outcome = reply.usage(), reply.job.requests, reply.outcome
        num_generated = max(0, usage.completion_tokens - num_resumed)
        metrics.REQUESTS.labels(outcome).inc()
        metrics.count_tokens(call.tenant.name, usage.prompt_tokens, usage.cached_tokens, num_generated)
        for request in requests:
            self._observe(request, "error" if reply.error else "abort")
        first_token_s = _since(reply.arrived_s, [reply.first_token_s])
        if first_token_s is not None and outcome == "completed":
            self._time(reply, first_token_s)
        if reply.error:
            call.fail(reply.error)
        elif outcome == "cancelled":
            call.abandon()
        call.details = {
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": num_generated,
            "resumed_tokens": num_resumed or None,
            "recoveries": sum(request.num_recoveries for request in requests),
            "fingerprint": reply.fingerprint,
            "queue_ms": milliseconds(_since(requests[0].queued_s, [r.admitted_s for r in requests])),
            "first_token_ms": milliseconds(first_token_s),
        }
        if trace is not None:
            trace.error = reply.error
            trace.root.note(request_id=reply.job.id, outcome=outcome, **asdict(usage))
        return num_generated

    def _time(self, reply: Reply, first_token_s: float) -> None:
        now_s = time.monotonic()
        request_s, per_token_s = now_s - reply.arrived_s, None
        metrics.REQUEST_SECONDS.observe(request_s)
        if (longest := max(len(log.token_ids) for r in reply.job.requests for log in r.logs)) > 1:
            per_token_s = (request_s - first_token_s) / (longest - 1)
            metrics.OUTPUT_TOKEN_SECONDS.observe(per_token_s)
        self.latencies.add(Timing(now_s, first_token_s, per_token_s, request_s))

    def _observe(self, request: RequestState, unfinished: str) -> None:
        self.finish_reasons.update(log.finish_reason or unfinished for log in request.logs)
        admitted_s, first_s, ended_s = request.admitted_s, request.first_token_s, request.ended_s
        if admitted_s is None or first_s is None or ended_s is None:
            return
        lengths = [len(log.token_ids) for log in request.logs]
        values = {
            "e2e_request_latency_seconds": ended_s - request.arrived_s,
            "request_queue_time_seconds": admitted_s - request.queued_s,
            "request_prefill_time_seconds": first_s - admitted_s,
            "request_decode_time_seconds": ended_s - first_s,
            "request_inference_time_seconds": ended_s - admitted_s,
            "request_prompt_tokens": len(request.prompt),
            "request_prefill_kv_computed_tokens": len(request.prompt) - (request.cached_tokens or 0),
            "request_max_num_generation_tokens": max(lengths),
            "request_params_max_tokens": request.params.max_tokens,
            "request_params_n": len(lengths),
        }
        if max(lengths) > 1:
            values["request_time_per_output_token_seconds"] = (ended_s - first_s) / (max(lengths) - 1)
        for name, value in values.items():
            self.histograms[name].observe(value)
        for length in lengths:
            self.histograms["request_generation_tokens"].observe(length)


def _since(start_s: float, times_s: list[float | None]) -> float | None:
    """How long it took to the first of these that has come."""
    return min((time_s - start_s for time_s in times_s if time_s is not None), default=None)
