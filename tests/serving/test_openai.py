"""The official client, unchanged."""

import openai
import pytest

from tests.serving.live import live

QUESTION = "what is its color?"


@pytest.fixture(scope="module")
def chat(assistant):
    with live(assistant, api_key="sesame") as served:
        direct = openai.DefaultHttpxClient(trust_env=False)
        yield openai.OpenAI(
            base_url=f"{served.url}/v1", api_key="sesame", http_client=direct, max_retries=0
        )


def image(body):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{body['image']}"}}


def asking(body, text=QUESTION):
    return {"role": "user", "content": [{"type": "text", "text": text}, image(body)]}


def test_a_conversation(chat, assistant, pictures, bodies):
    (model,) = chat.models.list()
    assert chat.models.retrieve(model.id) == model
    messages = [{"role": "system", "content": "You are helpful."}, asking(bodies[0])]
    first = chat.chat.completions.create(model=model.id, messages=messages, max_tokens=5, user="u")
    (choice,) = first.choices
    assert choice.message.content == assistant.answer(pictures[0], QUESTION, max_tokens=5)
    assert (choice.finish_reason, first.model, first.usage.completion_tokens) == (
        "length",
        "seesay",
        5,
    )
    assert first.usage.total_tokens == first.usage.prompt_tokens + 5 > 5

    messages += [choice.message, {"role": "user", "content": "and its number?"}]
    second = chat.chat.completions.create(
        model="any", messages=messages, max_completion_tokens=4096, extra_body={"caption": "red"}
    )
    history = [(QUESTION, choice.message.content)]
    expected = assistant.answer(pictures[0], "and its number?", history, "red", max_tokens=256)
    assert second.choices[0].message.content == expected
    assert second.usage.prompt_tokens > first.usage.prompt_tokens and second.id != first.id


def test_a_stream_adds_up_to_the_completion(chat, bodies):
    messages = [{"role": "user", "content": [image(bodies[1])]}, asking(bodies[1])]
    asked = {"model": "seesay", "messages": messages, "temperature": 1, "seed": 3, "max_tokens": 6}
    whole = chat.chat.completions.create(**asked)
    usage = {"stream_options": {"include_usage": True}}
    *chunks, last = chat.chat.completions.create(**asked, **usage, stream=True)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content or "" for delta in deltas) == whole.choices[0].message.content
    assert [delta.role for delta in deltas[:2]] == ["assistant", None] and len(chunks) > 2
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert (last.choices, last.usage, last.id) == ([], whole.usage, chunks[0].id)

    with chat.chat.completions.stream(**asked) as stream:
        (choice,) = stream.until_done().current_completion_snapshot.choices
    assert choice.message.content == whole.choices[0].message.content


def test_refusals_are_the_clients_own_errors(chat, served, bodies):
    with pytest.raises(openai.AuthenticationError) as raised:
        chat.with_options(api_key="wrong").models.list()
    assert raised.value.code == "invalid_api_key"

    remote = {"type": "image_url", "image_url": {"url": f"{served.url}/page/icon.svg"}}
    said = {"role": "assistant", "content": "red"}
    for change, message in [
        ({"messages": [{"role": "user", "content": QUESTION}]}, "give an image"),
        ({"messages": [asking(bodies[1]), asking(bodies[0])]}, "one image"),
        (
            {
                "messages": [
                    asking(bodies[0]) | {"content": [{"type": "text", "text": "a"}, remote]}
                ]
            },
            "no URL",
        ),
        ({"messages": [asking(bodies[0]), said]}, "end with a question"),
        ({"messages": [asking(bodies[0], "x" * 16_001)]}, "at most 16000"),
        ({"messages": [asking(bodies[0]), said] * 65 + [asking(bodies[0])]}, "at most 64"),
        ({"messages": []}, "messages"),
        ({"n": 2}, "n is not supported"),
        ({"stop": ["."], "stream": True}, "stop is not supported"),
        ({"temperature": 3}, "temperature"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message) as raised:
            chat.chat.completions.create(**{"model": "m", "messages": [asking(bodies[0])]} | change)
        assert raised.value.type == "invalid_request_error"
