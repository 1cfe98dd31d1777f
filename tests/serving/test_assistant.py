"""`seesay.load`, and its cache of features."""

import gc
import re
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import fsspec
import numpy as np
import pytest
from PIL import Image

import seesay
from seesay.errors import SeesayError
from seesay.vision.cache import ENTRY_BYTES, FeatureCache

QUESTION = "what is its color?"


@pytest.fixture
def counted(model_folder):
    """A model with an empty cache, whose extractor counts its calls."""
    assistant = seesay.load(model_folder)
    assistant.processor.extractor = Mock(wraps=assistant.processor.extractor)
    return assistant, assistant.processor.extractor


def rows(assistant, image):
    return assistant.prompt(image, QUESTION).dialog.features["grid"]


def test_a_follow_up_decodes_and_extracts_nothing(counted, pictures, monkeypatch):
    assistant, extractor = counted
    first = assistant.reply(pictures[0], QUESTION, max_tokens=4)
    monkeypatch.setattr(Image, "open", pytest.fail)
    by_turn = assistant.answer(pictures[0].read_bytes(), "why?", [first])
    assert by_turn == assistant.answer(str(pictures[0]), "why?", [(QUESTION, first.answer)])
    assert extractor.call_count == 1


def test_concurrent_questions_about_one_picture_extract_it_once(counted, pictures):
    assistant, extractor = counted
    with ThreadPoolExecutor(12) as pool:
        found = list(pool.map(lambda n: rows(assistant, pictures[n % 2]), range(12)))
    assert extractor.call_count == 2
    expected = extractor(pictures[:1]) + extractor(pictures[1:2])
    assert all(np.array_equal(got, expected[n % 2]["grid"]) for n, got in enumerate(found))


def test_the_cache_goes_by_content_and_not_by_name_or_identity(assistant, pictures, tmp_path):
    file = shutil.copy(pictures[0], tmp_path / "latest.png")
    before = rows(assistant, file)
    shutil.copy(pictures[1], file)
    assert np.array_equal(rows(assistant, file), rows(assistant, pictures[1]))
    assert not np.array_equal(rows(assistant, file), before)

    image = Image.new("P", (8, 8))
    image.putpalette([255, 0, 0])
    red = rows(assistant, image)
    image.putpalette([0, 0, 255])  # the same pixels
    assert not np.array_equal(rows(assistant, image), red)
    rows(assistant, image)[:] = 0  # a caller cannot spoil what is kept
    assert rows(assistant, image).any()


def test_the_cache_keeps_the_latest_within_its_bytes():
    def extract(pictures):
        return [{"rows": row} for row in np.zeros((8, 10_000), np.uint8)[: len(pictures)]]

    cache = FeatureCache(extract, batch_size=2, max_bytes=3 * (10_000 + ENTRY_BYTES))
    cache.on_use = Mock()
    cache([b"a", b"b", b"a", b"c"])
    cache([b"a", b"d"])
    assert [call.args for call in cache.on_use.call_args_list] == [(4, 1), (2, 1)]
    assert [cache.holds([key]) for key in (b"a", b"b", b"c", b"d")] == [True, False, True, True]

    cache.on_use = lambda pictures, hits: None
    tracemalloc.start()
    assert len(cache([bytes([n]) for n in range(50)])) == 50  # more than it can hold
    gc.collect()
    traces = tracemalloc.take_snapshot().traces  # of which some may be other threads'
    held = sum(t.size for t in traces if re.search("cache|test_assistant", t.traceback[0].filename))
    tracemalloc.stop()
    assert 30_000 < held < 1.2 * cache.bytes_held < 40_000
    assert len(FeatureCache(extract, 2, max_bytes=0)([b"a"])) == 1


def test_a_model_loads_from_any_fsspec_url(model_folder, assistant, pictures):
    fsspec.filesystem("memory").put(str(model_folder), "/served", recursive=True)
    remote = seesay.load("memory://served", precision="fp32")
    assert remote.answer(pictures[0], QUESTION) == assistant.answer(pictures[0], QUESTION)


def test_an_explanation_is_a_picture(assistant, pictures):
    drawn = assistant.explain(pictures[0], QUESTION, [("why?", "red")])
    blind = assistant.explain({"grid": rows(assistant, pictures[0])}, QUESTION, [("why?", "red")])
    assert drawn.mode == "RGB" and drawn.tobytes() != blind.tobytes()


def test_slips_are_named(assistant, pictures, tmp_path):
    for arguments, message in [
        ((tmp_path / "cat.jpg", QUESTION), "cat.jpg cannot be read: No such file"),
        ((tmp_path, QUESTION), "cannot be read: Is a directory"),
        ((np.zeros((8, 8, 3)), QUESTION), "the image is a ndarray"),
        ((None, QUESTION), r"give an image, or the features grid \[4, 128\]"),
        ((pictures[0], " "), "the question is empty"),
        ((pictures[0], QUESTION, ("is", "no")), r"\(question, answer\) pairs"),
    ]:
        with pytest.raises(SeesayError, match=message):
            assistant.answer(*arguments)
