"""The chat page in headless Chromium, against the real routes."""

import base64
import io
import json
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from matplotlib import colormaps
from PIL import ExifTags, Image
from playwright.sync_api import expect

from seesay.inference.engine import Engine
from seesay.models.interface import AttentionMap, Explanation
from tests.serving.live import encoded, eventually, live

pytestmark = pytest.mark.system

PATIENCE_MS = 60_000
QUESTIONS = ["how many red digits are there?", "what is its color?", "what is its number?"]
HAND_OVER = """([type, data]) => {
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], "photo"));
    const event = type === "drop"
        ? new DragEvent(type, { dataTransfer: files, bubbles: true })
        : new ClipboardEvent(type, { clipboardData: files, bubbles: true });
    document.body.dispatchEvent(event);
}"""


@pytest.fixture(scope="module", autouse=True)
def patience():
    expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def visit(browser, url, proxy=None, **device):
    """Fails if the page throws, breaks its content policy, or asks for anything outside `url`."""
    faults = []
    with browser.new_context(**device) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(url) or faults.append(sent.url))
        if proxy:
            page.route("**/*", proxy)
        page.goto(url)
        yield page
    assert not faults


@pytest.fixture
def page(browser, served):
    with visit(browser, served.url) as page:
        yield page


@pytest.fixture
def chat(page, pictures):
    page.set_input_files("#file", pictures[0])
    expect(page.get_by_role("img", name="Your photo")).to_be_visible()
    return page


def send(page, question):
    """Gives the body of the request."""
    with page.expect_request("**/v1/answer") as sent:
        page.get_by_label("Question").fill(question)
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def ask(page, question):
    count = page.locator(".answer").count()
    body = send(page, question)
    expect(page.locator(".answer:enabled")).to_have_count(count + 1)
    return body


def decoded(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB")


def shown_photo(page):
    return decoded(page.locator("#photo").evaluate("(canvas) => canvas.toDataURL()"))


def meters(page):
    return page.locator("meter").evaluate_all("(all) => all.map((meter) => meter.value)")


def test_a_chat_gives_the_models_answers_and_the_attention_of_any(chat, assistant, pictures):
    history, weights = [], []
    chat.get_by_label("Caption").fill("four digits")
    for question in QUESTIONS:
        ask(chat, question)
        asked = pictures[0], question, history, "four digits"
        weights.append(assistant.model.explain(assistant.prompt(*asked)).history)
        history.append((question, assistant.answer(*asked)))
    expect(chat.locator(".answer")).to_have_text([answer for _, answer in history])
    assert meters(chat) == pytest.approx(weights[2], abs=1e-4)
    chat.locator(".answer").nth(1).click()
    expect(chat.locator(".answer").nth(1)).to_have_attribute("aria-pressed", "true")
    assert meters(chat) == pytest.approx(weights[1], abs=1e-4)
    chat.get_by_role("button", name="New chat").click()
    assert ask(chat, QUESTIONS[0])["history"] == []


def test_each_stages_heat_lies_on_the_cells_of_its_rows(page, served, tmp_path, monkeypatch):
    # An untrained model looks everywhere alike.
    stages = {"first": [0, 0.7, 0.2, 0.1], "second": [0.1, 0.3, 0.6, 0]}
    maps = [AttentionMap(stage, "grid", weights) for stage, weights in stages.items()]
    monkeypatch.setattr(served.service.model, "explain", lambda prompt: Explanation(maps))
    shades = np.array([[0, 90], [255, 170]], np.uint8)
    Image.fromarray(shades).resize((300, 200), Image.Resampling.NEAREST).save(tmp_path / "a.png")
    page.set_input_files("#file", tmp_path / "a.png")
    ask(page, QUESTIONS[1])
    for stage, weights in stages.items():
        page.locator("#looks label", has_text=stage).click()
        cells = np.asarray(shown_photo(page).resize((2, 2), Image.Resampling.NEAREST), float)
        colours = (cells - 0.4 * shades[..., None]).reshape(4, 3) / 0.6
        expected = colormaps["viridis"](np.divide(weights, max(weights)), bytes=True)
        np.testing.assert_allclose(colours, expected[:, :3], atol=12)


@pytest.mark.parametrize("way", ["drop", "paste"])
def test_a_new_photo_starts_a_new_chat(chat, pictures, way):
    ask(chat, QUESTIONS[0])
    chat.evaluate(HAND_OVER, [way, encoded(pictures[1])])
    expect(chat.locator(".answer")).to_have_count(0)
    body = ask(chat, QUESTIONS[1])
    assert body["history"] == []
    assert decoded(body["image"]).tobytes() == Image.open(pictures[1]).convert("RGB").tobytes()


def test_a_large_rotated_photo_is_sent_small_and_upright_as_it_is_shown(page, tmp_path):
    photo, tags = Image.new("RGB", (6000, 4000), "blue"), Image.Exif()
    photo.paste("red", (0, 0, 3000, 4000))
    tags[ExifTags.Base.Orientation] = 6  # its left side is the top
    photo.save(tmp_path / "a.jpg", exif=tags)
    page.set_input_files("#file", tmp_path / "a.jpg")
    sent = decoded(ask(page, QUESTIONS[0])["image"])
    assert sent.width * sent.height < 2.1e6 and not sent.getexif()
    for image in sent, shown_photo(page):
        assert image.width / image.height == pytest.approx(2 / 3, abs=0.01)
        halves = np.asarray(image.resize((1, 2), Image.Resampling.NEAREST))[:, 0]
        np.testing.assert_allclose(halves, [[255, 0, 0], [0, 0, 255]], atol=3)


def test_an_answer_shows_as_it_comes_and_can_be_stopped(chat, served, monkeypatch):
    go_on, submit = threading.Event(), Engine.submit

    def held_after_the_first_piece(engine, request):
        if on_text := request.on_text:
            request.on_text = lambda text: (on_text(text), go_on.wait(120))
        return submit(engine, request)

    monkeypatch.setattr(Engine, "submit", held_after_the_first_piece)
    try:
        send(chat, QUESTIONS[1])
        expect(chat.locator("[aria-busy=true] .answer")).not_to_be_empty()
        chat.get_by_role("button", name="Stop").click()
        expect(chat.get_by_label("Question")).to_have_value(QUESTIONS[1])
    finally:
        go_on.set()
    eventually(lambda: served.service.engine.running == 0)
    expect(chat.get_by_role("alert")).to_be_empty()
    assert ask(chat, QUESTIONS[0])["history"] == []


def test_refusals_are_shown_and_lose_nothing(page, pictures):
    alert = page.get_by_role("alert")
    send(page, QUESTIONS[0])
    expect(alert).to_contain_text("give an image")
    page.set_input_files("#file", {"name": "<i>.png", "mimeType": "image/png", "buffer": b"text"})
    expect(alert).to_contain_text("cannot read <i>.png")
    page.set_input_files("#file", pictures[0])
    expect(alert).to_be_empty()
    ask(page, QUESTIONS[0])
    send(page, "x" * 16_001)
    expect(alert).to_contain_text("16000 characters")
    expect(page.get_by_label("Question")).to_have_value("x" * 16_001)
    for fault, message in [
        (lambda route: route.abort(), "cannot be reached"),
        (lambda route: route.fulfill(status=502, body="<h1>Bad gateway"), "status 502"),
        (lambda route: route.fulfill(body='data: {"delta": "a"}\n\n'), "ended before the answer"),
    ]:
        with page.route("**/v1/answer", fault):
            send(page, QUESTIONS[1])
            expect(alert).to_contain_text(message)
    assert len(ask(page, QUESTIONS[1])["history"]) == 1
    expect(alert).to_be_empty()


def test_text_stays_text(chat):
    markup = '<img src="x" onerror="document.title = 1"> &amp; </p> 猫'
    reply = json.dumps({"answer": markup, "dropped_turns": 0})
    with chat.route("**/v1/answer", lambda route: route.fulfill(body=f"data: {reply}\n\n")):
        ask(chat, markup)
    expect(chat.locator(".question, .answer")).to_have_text([markup, markup])
    assert chat.locator("#turns img").count() == 0


def test_the_key_is_asked_for_by_keyboard_alone(browser, assistant, pictures):
    with live(assistant, "sésame") as locked, visit(browser, locked.url) as page:
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Choose a photo").press("Enter")
        chooser.value.set_files(pictures[0])
        expect(page.get_by_label("Question")).to_be_focused()
        page.keyboard.type(f"{QUESTIONS[0]}\n")
        expect(page.get_by_role("textbox", name="wants an API key")).to_be_focused()
        page.keyboard.press("Escape")
        expect(page.get_by_role("alert")).to_contain_text("wants an API key")
        page.keyboard.press("Enter")
        for label, key in ("wants an API key", "wrong"), ("key is wrong", "sésame"):
            expect(page.get_by_role("textbox", name=label)).to_be_focused()
            page.keyboard.type(f"{key}\n")
        expect(page.locator(".answer:enabled")).to_have_count(1)
        ask(page, QUESTIONS[1])
        for _ in range(2):
            page.keyboard.press("Shift+Tab")
        page.keyboard.press("Enter")
        expect(page.locator(".answer").first).to_have_attribute("aria-pressed", "true")
        for key in "Shift+Tab", "Shift+Tab", "ArrowRight":
            page.keyboard.press(key)
        expect(page.get_by_role("radio").nth(1)).to_be_checked()


def test_dropped_turns_on_a_dark_phone(browser, crossmod, mnist, pictures):
    phone = {"viewport": {"width": 320, "height": 568}, "is_mobile": True, "color_scheme": "dark"}
    forgetful = crossmod(mnist, max_history_tokens=100)
    with live(forgetful) as served, visit(browser, served.url, **phone) as page:
        page.set_input_files("#file", pictures[0])
        for question in "W" * 300, *QUESTIONS[:2]:
            body = ask(page, question)
        history = [(turn["question"], turn["answer"]) for turn in body["history"]]
        (tokenized,) = forgetful.model.tokenize([forgetful.prompt(pictures[0], question, history)])
        assert page.locator(".dropped").count() == tokenized.dropped_turns > 0
        expect(page.locator(".note").last).to_contain_text("no room for the oldest")
        for part in "#photo", "#looks", "#send", "#restart":
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
        assert page.locator("#history").evaluate("(log) => log.scrollWidth") <= 320
        assert np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("L")).mean() < 100


def test_it_works_under_a_path_prefix(browser, served, pictures):
    def proxy(route):
        route.fulfill(response=route.fetch(url=route.request.url.replace("/team/vision/", "/")))

    with visit(browser, f"{served.url}/team/vision/", proxy) as page:
        page.set_input_files("#file", pictures[0])
        assert ask(page, QUESTIONS[0])["question"] == QUESTIONS[0]
