"""schemathesis makes requests from the OpenAPI schema, valid ones and others."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, reject, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.errors import InvalidSchema
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from seesay.shards import ShardSet
from seesay.tasks.comet.formats import format_album
from tests.serving.live import live

CHECKS = [not_a_server_error, status_code_conformance, response_schema_conformance]
ABOUT = "image", "features", "graph", "photos"


@pytest.mark.parametrize("path", ["/v1/answer", "/v1/rank", "/v1/chat/completions"])
def test_no_request_about_a_picture_gives_a_server_error(served, path):
    fuzz(served, path, {"features": {"grid": [[0.5] * 128] * 4}})


def test_no_request_about_an_album_gives_a_server_error(crossmod, albums):
    (dialog,) = ShardSet(albums).read([0])
    features = {"grid": dialog.features["grid"].tolist()}
    with live(crossmod(albums, protocol="end-to-end")) as served:
        fuzz(served, "/v1/answer", {"features": features, "graph": format_album(dialog.album)})


def fuzz(served, path, about):
    operation = schemathesis.openapi.from_url(f"{served.url}/openapi.json")[path]["POST"]
    cases = st.one_of(operation.as_strategy(generation_mode=mode) for mode in GenerationMode)
    statuses = set()

    @settings(max_examples=40, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(st.data())
    def send(data):
        try:
            case = data.draw(cases)
        except InvalidSchema:  # it has mutated the schema into one that it cannot draw from
            reject()
        statuses.add(case.call_and_validate(checks=CHECKS).status_code)
        # What is drawn never fits the model, so it goes again with features that do.
        if isinstance(case.body, dict):
            case.body = {k: v for k, v in case.body.items() if k not in ABOUT} | about
            if isinstance(messages := case.body.get("messages"), list):
                messages.append({"role": "user", "content": "what is it?"})
            if path != "/v1/rank":
                case.body["max_tokens"] = 4
            statuses.add(case.call_and_validate(checks=CHECKS).status_code)

    send()
    assert {200, 400} <= statuses
