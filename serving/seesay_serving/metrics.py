"""What a replica measures. Ray exports it to Prometheus, with `ray_` in front of each name."""

from typing import Any

from ray.serve.metrics import Counter, Histogram

SECONDS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30]
# Ray counts a value as its bucket's middle, so these put each size in the middle of its own.
SIZES = [size + 0.5 for size in range(33)]
OUTCOMES = {200: "ok", 401: "unauthorized", 499: "cancelled", 503: "overloaded"}


class Metrics:
    def __init__(self) -> None:
        labels: Any = ("endpoint", "outcome")  # Ray's annotation allows only one
        self.requests = Counter("seesay_requests_total", "Requests to the model.", labels)
        self.latency_s = Histogram(
            "seesay_request_latency_seconds", "Of answered requests.", SECONDS, ("endpoint",)
        )
        self.first_token_s = Histogram(
            "seesay_time_to_first_token_seconds", "With image decoding and queueing.", SECONDS
        )
        self.batch_size = Histogram("seesay_batch_size", "Requests in each model step.", SIZES)
        self.tokens = Counter("seesay_generation_tokens_total", "Tokens generated.")

    def count_request(self, endpoint: str, status: int, latency_s: float) -> None:
        outcome = OUTCOMES.get(status, "invalid" if status < 500 else "error")
        self.requests.inc(tags={"endpoint": endpoint, "outcome": outcome})
        if outcome == "ok":
            self.latency_s.observe(latency_s, {"endpoint": endpoint})
