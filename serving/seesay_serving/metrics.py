"""What a replica measures. Ray exports it to Prometheus, with `ray_` in front of each name."""

from itertools import product
from typing import Any

from ray.serve.metrics import Counter, Gauge, Histogram

from seesay.backends import ray_state

SECONDS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]
# Ray counts a value as its bucket's middle, so these put each size in the middle of its own.
SIZES = [size + 0.5 for size in range(33)] + [48.5, 64.5, 128.5]

CLIENT_LEFT = 499
ENDPOINTS = {"answer": "answer", "rank": "rank", "chat/completions": "chat"}  # by route
OUTCOMES = {200: "ok", 401: "unauthorized", CLIENT_LEFT: "cancelled", 503: "overloaded"}


class Total(Counter):
    def add(self, count: int, **labels: str) -> None:
        ray_state.add_to_counter(self, count, labels)


class ServingMetrics:
    def __init__(self) -> None:
        labels: Any = ("endpoint", "outcome")  # Ray's annotation allows only one
        self.requests = Total("seesay_requests_total", "Requests under /v1/.", labels)
        self.prompt_tokens = Total("seesay_prompt_tokens_total", "Tokens read.")
        self.generation_tokens = Total("seesay_generation_tokens_total", "Tokens generated.")
        self.cache_queries = Total("seesay_feature_cache_queries_total", "Pictures asked about.")
        self.cache_hits = Total("seesay_feature_cache_hits_total", "Those not extracted anew.")

        self.latency_s = Histogram(
            "seesay_request_latency_seconds", "Of answered requests.", SECONDS, ("endpoint",)
        )
        self.first_token_s = Histogram(
            "seesay_time_to_first_token_seconds", "With extraction and queueing.", SECONDS
        )
        self.queue_s = Histogram(
            "seesay_request_queue_time_seconds", "Until the model takes it up.", SECONDS
        )
        self.batch_size = Histogram("seesay_batch_size", "Requests in each model step.", SIZES)

        self.waiting = Gauge("seesay_num_requests_waiting", "For features, or for the model.")
        self.running = Gauge("seesay_num_requests_running", "In the model's batch.")
        self.cache_bytes = Gauge("seesay_feature_cache_bytes", "Held by the feature cache.")

        # Prometheus sees no increase in a series' first sample, so each starts at zero.
        outcomes = (*OUTCOMES.values(), "invalid", "error")
        for endpoint, outcome in product((*ENDPOINTS.values(), "other"), outcomes):
            self.requests.add(0, endpoint=endpoint, outcome=outcome)
        self.prompt_tokens.add(0)
        self.generation_tokens.add(0)
        self.count_pictures(0, 0)

    def count_request(self, endpoint: str, status: int, latency_s: float) -> None:
        outcome = OUTCOMES.get(status, "invalid" if status < 500 else "error")
        self.requests.add(1, endpoint=endpoint, outcome=outcome)
        if outcome == "ok":
            self.latency_s.observe(latency_s, {"endpoint": endpoint})

    def count_pictures(self, pictures: int, hits: int) -> None:
        self.cache_queries.add(pictures)
        self.cache_hits.add(hits)
