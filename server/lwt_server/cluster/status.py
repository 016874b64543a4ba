"""One `/health` and one `/metrics` from those of all replicas."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import JSONResponse
from starlette.types import Message

from lwt_server.schema.replies import Health


class Answer(NamedTuple):
    replica: str
    start: Message
    body: bytes

    @classmethod
    def of(cls, replica: str, messages: list[Message]) -> "Answer":
        start, *pieces = messages
        return cls(replica, start, b"".join(piece["body"] for piece in pieces))

    def with_body(self, body: bytes) -> list[Message]:
        headers = [header for header in self.start["headers"] if header[0] != b"content-length"]
        start = {**self.start, "headers": [*headers, (b"content-length", b"%d" % len(body))]}
        return [start, {"type": "http.response.body", "body": body}]


def _health(answers: list[Answer]) -> list[Message]:
    """It serves if any replica does, and is degraded if any that serves is."""
    best = min(answers, key=lambda answer: answer.start["status"])
    merged, reports = json.loads(best.body), [json.loads(answer.body) for answer in answers]
    well = [report for report in reports if report["status"] in ("ok", "degraded")]
    if degraded := [report for report in well if report["status"] == "degraded"]:
        merged |= {"status": "degraded", "store": degraded[0]["store"]}
    merged["replicas"] = len(well)
    merged["slots"] = sum((Counter(report["slots"]) for report in well), Counter[str]())
    merged["fallbacks"] = {path: why for r in reports for path, why in r["fallbacks"].items()}
    for count in "running", "waiting":
        merged[count] = sum(report[count] for report in reports)
    for tier in "gpu", "memory":
        merged["snapshot_bytes"][tier] = sum(r["snapshot_bytes"][tier] for r in reports)
    return best.with_body(json.dumps(merged).encode())


def health_of_none(is_loading: bool) -> JSONResponse:
    report = Health(
        status="loading" if is_loading else "restarting",
        store=None,
        device=None,
        path=None,
        fallbacks={},
        slots=None,
        running=0,
        waiting=0,
        snapshot_bytes={"gpu": 0, "memory": 0, "disk": None},
        replicas=0,
    )
    return JSONResponse(report, 503)


class _Labelled(CollectorRegistry):
    """Counters are not summed, since a replica that is replaced starts again from zero."""

    def __init__(self, answers: list[Answer]) -> None:
        self._answers = answers

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for replica, _, body in self._answers:
            for own in text_string_to_metric_families(body.decode()):
                family = families.setdefault(
                    own.name, Metric(own.name, own.documentation, own.type)
                )
                for sample in own.samples:
                    family.add_sample(
                        sample.name, sample.labels | {"replica": replica}, sample.value
                    )
        return families.values()


def _metrics(answers: list[Answer]) -> list[Message]:
    return answers[0].with_body(generate_latest(_Labelled(answers)))


MERGERS: dict[str, Callable[[list[Answer]], list[Message]]] = {
    "/health": _health,
    "/metrics": _metrics,
}
