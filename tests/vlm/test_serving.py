import io

import pytest
from openai import BadRequestError, OpenAI

import seesay
from seesay_cli.main import main
from tests.serving.live import encoded, events, live
from tests.vlm.oracle import Oracle, picture, say

A, B = picture(0), picture(1)


@pytest.fixture(scope="module")
def base(tiny_vlms):
    return tiny_vlms("smolvlm")


@pytest.fixture(scope="module")
def served(base):
    with live(seesay.load(base, precision="fp32")) as served:
        yield served


def in_base64(image):
    image.save(file := io.BytesIO(), "PNG")
    return encoded(file.getvalue())


def for_openai(message):
    def part(given):
        if given["type"] == "text":
            return given
        url = f"data:image/png;base64,{in_base64(given['image'])}"
        return {"type": "image_url", "image_url": {"url": url}}

    return message | {"content": list(map(part, message["content"]))}


def test_an_openai_client_holds_a_chat_with_any_number_of_pictures(served, oracle):
    create = OpenAI(base_url=f"{served.url}/v1", api_key="none").chat.completions.create
    chat = [say("system", "Be brief.")]
    for question, *pictures in ("hello?",), ("what is it?", A), ("why?",), ("and this?", B):
        chat.append(say("user", question, *pictures))
        reply = create(model="any", messages=list(map(for_openai, chat)), max_tokens=6)
        assert reply.choices[0].message.content == oracle.answer(chat, 6)
        chat.append(say("assistant", "it is red"))
    with pytest.raises(BadRequestError, match="33 images, and the limit is 32"):
        create(model="any", messages=[for_openai(say("user", "?", *map(picture, range(33))))])


def test_an_answer_of_2048_tokens_streams_and_comes_back_as_history(served, monkeypatch):
    monkeypatch.setattr(served.service.model, "end_token", -1)
    body = {"image": in_base64(A), "question": "what is it?"}
    *pieces, reply = events(served.client.post("/v1/answer", json=body | {"stream": True}))
    assert (reply["tokens"], reply["cut_short"]) == (2048, True)
    assert "".join(piece["delta"] for piece in pieces) == reply["answer"]
    history = [{"question": "what is it?", "answer": reply["answer"]}]
    more = {"history": history, "max_tokens": 1, "attention": True}
    (shown,) = served.client.post("/v1/answer", json=body | more).json()["attention"]["looks"]
    assert len(shown["weights"]) == len(shown["boxes"]) == 4


def test_the_commands_take_a_pretrained_model(base, tmp_path, capsys):
    (folder := tmp_path / "photos").mkdir()
    for name, image in ("a.png", A), ("b.png", B):
        image.save(folder / name)
    settings = "--max-tokens", "5", "--precision", "fp32"
    assert (
        main(["ask", str(base), str(folder / "a.png"), "why?", "--system", "Hi.", *settings]) == 0
    )
    expected = Oracle(base).answer([say("system", "Hi."), say("user", "why?", A)], 5)
    assert capsys.readouterr().out == f"{expected}\n"
    assert main(["ask", str(base), str(folder), "why?", "--tiles", "4", *settings]) == 0
    assert "b.png," in capsys.readouterr().out
    (folder / "q.csv").write_text("image,question,answer\na.png,why?,no\nb.png,why?,yes\n")
    assert main(["evaluate", str(base), str(folder / "q.csv"), "--swap-images", *settings]) == 0
    assert "accuracy_gain" in capsys.readouterr().out
