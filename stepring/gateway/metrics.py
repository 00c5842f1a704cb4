"""The gateway's scrape. What means the same as in vLLM has vLLM's name and labels.

Everything but the use of KV counts this gateway's own requests, so that gateways add up.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from prometheus_client import Metric, ProcessCollector

from stepring._shared.histogram import Labels
from stepring.gateway.model_metrics import ModelMetrics
from stepring.gateway.names import ModelCard
from stepring.gateway.routing import Router, UpstreamUsage
from stepring.scheduler.usage import Usage

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
HERE = "gateway"  # the `engine` of what no one daemon accounts for
# The name after "vllm:", the attribute that has the value, and the help.
HISTOGRAMS = (
    ("time_to_first_token_seconds", "first_token", "From a request's arrival to its first token."),
    ("inter_token_latency_seconds", "next_token", "From one output of a request to the next."),
    ("request_time_per_output_token_seconds", "mean_next_token", "The mean for each request."),
    ("request_decode_time_seconds", "decoding", "From a request's first token to its last."),
    ("e2e_request_latency_seconds", "whole", "From a request's arrival to its last token."),
    ("request_prompt_tokens", "prompt_lengths", "Tokens in a finished request's prompt."),
    ("request_generation_tokens", "answer_lengths", "Tokens in a finished request's answer."),
)
TOKEN_COUNTERS = (
    ("prompt_tokens", "prompt_tokens", "Tokens of prompts, the cached ones included."),
    ("generation_tokens", "generated_tokens", "Tokens of answers."),
)
USAGE_GAUGES = (
    ("num_requests_running", "running", "Requests in a daemon's batch."),
    ("num_requests_waiting", "waiting", "Requests that wait for their turn, or for a daemon."),
    ("kv_cache_usage_perc", "kv_usage", "The share of the KV that any gateway's requests hold."),
)
USAGE_COUNTERS = (
    ("prefix_cache_queries", "prefix_queries", "Prompt tokens looked up in the prefix cache."),
    ("prefix_cache_hits", "prefix_hits", "Prompt tokens found there."),
    ("num_preemptions", "preemptions", "Times that a request had to give up its blocks."),
)

Values = Iterable[tuple[Labels, float]]


class Metrics:
    """A collector for prometheus_client. No label's value is a client's to choose."""

    def __init__(self, router: Router, max_requests: int, labels: Mapping[str, str]) -> None:
        """Every sample gets the `labels`."""
        self.places_taken = 0
        self._router = router
        self._max_requests = max_requests
        self._labels = labels
        self._process = ProcessCollector(registry=None)
        self._models: dict[str, ModelMetrics] = {}
        self._by_class = Counter[tuple[str, str, int]]()
        self._by_ending = Counter[tuple[str, int]]()

    def of(self, card: ModelCard) -> ModelMetrics:
        if card.base not in self._models:
            self._models[card.base] = ModelMetrics(card.max_model_len)
        return self._models[card.base]

    @contextmanager
    def open_for(self, card: ModelCard, choices: int) -> Iterator[None]:
        model = self.of(card)
        model.open_choices += choices
        try:
            yield
        finally:
            model.open_choices -= choices

    def count_request(self, method: str, route: str, sent_status: int, status: int) -> None:
        self._by_class[method, route, sent_status // 100] += 1
        self._by_ending[route, status] += 1

    def collect(self) -> Iterator[Metric]:
        for card in self._router.cards.values():  # so that its counts start at 0, and not at 1
            self.of(card)
        own = *self._of_gateway(), *self._of_daemons(), *self._of_models()
        for metric in *self._process.collect(), *own:
            metric.samples = [
                each._replace(labels={**each.labels, **self._labels}) for each in metric.samples
            ]
            yield metric

    def _of_gateway(self) -> Iterator[Metric]:
        for name, text, value in (
            ("ready", "1 while a daemon is up.", self._router.is_up),
            ("open_requests", "Choices that run or wait.", self.places_taken),
            (
                "max_requests",
                "The limit on those, past which the answer is 429.",
                self._max_requests,
            ),
        ):
            yield _family(f"stepring_gateway_{name}", "gauge", text, [({}, value)])
        yield _family(
            "stepring_gateway_prefill_fallbacks",
            "counter",
            "Prompts that no prefill daemon computed.",
            [({}, self._router.prefill_fallbacks)],
        )
        yield _family(
            "stepring_gateway_requests",
            "counter",
            "HTTP requests by how they ended, which for a stream need not be its 200.",
            (
                ({"handler": route, "status": status}, count)
                for (route, status), count in self._by_ending.items()
            ),
        )
        yield _family(
            "http_requests",
            "counter",
            "HTTP requests by the status that was sent.",
            (
                ({"method": method, "handler": route, "status": f"{hundreds}xx"}, count)
                for (method, route, hundreds), count in self._by_class.items()
            ),
        )

    def _of_daemons(self) -> Iterator[Metric]:
        upstreams = self._router.usages()
        yield _family(
            "stepring_gateway_daemon_up",
            "gauge",
            "1 for a daemon that takes this gateway's requests.",
            (({"engine": each.address, "role": each.role}, each.is_up) for each in upstreams),
        )
        served = {each.model for each in upstreams if each.is_up and each.role == "target"}
        usages = [
            ({"model_name": each.model, "engine": each.address}, usage)
            for each in upstreams
            if each.model and (usage := _as_it_stands(each, each.model in served))
        ]
        # Where the daemons' queues are not known, as under Ray, a 0 would mislead.
        stranded = [
            ({"model_name": name, "engine": HERE}, 0 if name in served else model.open_choices)
            for name, model in self._models.items()
            if all(each.usage for each in upstreams)
        ]
        for kind, table in ("gauge", USAGE_GAUGES), ("counter", USAGE_COUNTERS):
            for name, attribute, text in table:
                values = [(labels, getattr(usage, attribute)) for labels, usage in usages]
                values += stranded if attribute == "waiting" else ()
                yield _family(f"vllm:{name}", kind, text, values)

    def _of_models(self) -> Iterator[Metric]:
        models = [
            ({"model_name": name, "engine": HERE}, model) for name, model in self._models.items()
        ]
        for name, attribute, text in HISTOGRAMS:
            family = Metric(f"vllm:{name}", text, "histogram")
            for labels, model in models:
                for suffix, own, value in getattr(model, attribute).samples(labels):
                    family.add_sample(family.name + suffix, own, value)
            yield family
        for name, attribute, text in TOKEN_COUNTERS:
            values = [(labels, getattr(model, attribute)) for labels, model in models]
            yield _family(f"vllm:{name}", "counter", text, values)
        yield _family(
            "vllm:request_success",
            "counter",
            "Requests that have ended, however they did.",
            (
                (labels | {"finished_reason": ending}, count)
                for labels, model in models
                for ending, count in model.endings.items()
            ),
        )


def _as_it_stands(upstream: UpstreamUsage, is_served: bool) -> Usage | None:
    """What a daemon has while it is down waits. If no other is up, it counts under the gateway."""
    usage = upstream.usage
    if not usage or (upstream.is_up and is_served):
        return usage
    return replace(usage, running=0, waiting=usage.running + usage.waiting if is_served else 0)


def _family(name: str, kind: str, text: str, values: Values) -> Metric:
    family = Metric(name, text, kind)
    for labels, value in values:
        labels_as_text = {key: str(each) for key, each in labels.items()}
        family.add_sample(name + "_total" * (kind == "counter"), labels_as_text, value)
    return family
