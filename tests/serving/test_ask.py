"""`seesay ask`, against the Python API."""

import io
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

import seesay
import seesay.viz.figure
from seesay.dialog import Call, FeatureSpec
from seesay.models.folder import save_model
from seesay.shards import ShardSet
from seesay.tasks.comet.generated import draw
from seesay_cli.main import main
from tests.data.helpers import tsv_line
from tests.toy_corpus import ToyCorpus, tiny_raanet

QUESTION = "what is its color?"


@pytest.fixture
def ask(capsys, monkeypatch):
    """Runs the command on a loaded model. Gives the lines of its output, or its complaint."""

    def run(assistant, *arguments, typed=""):
        monkeypatch.setattr(seesay, "load", lambda url, precision, tiles: assistant)
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        capsys.readouterr()
        failed = main(["ask", "model", *map(str, arguments)])
        out, error = capsys.readouterr()
        return error if failed else out.splitlines()

    return run


@pytest.fixture
def drawing(monkeypatch):
    spy = Mock(wraps=seesay.viz.figure.draw_explanation)
    monkeypatch.setattr(seesay.viz.figure, "draw_explanation", spy)
    return spy


def loaded(model, folder):
    save_model(model, folder / "model")
    return seesay.load(folder / "model", precision="fp32")


def test_it_answers_and_draws_as_python_does(model_folder, pictures, tmp_path, capsys):
    history, figure = [("how many 7s are there?", "one"), ("is it red?", "no")], tmp_path / "a.PNG"
    command = ["ask", model_folder, pictures[0], QUESTION, "--caption", "four digits"]
    command += ["--turn", *history[0], "--turn", *history[1], "--precision", "bf16"]
    assert main([*map(str, command), "--explain", str(figure)]) == 0
    assistant = seesay.load(model_folder, precision="bf16")
    asked = pictures[0], QUESTION, history, "four digits"
    assert capsys.readouterr().out == assistant.answer(*asked) + "\n"
    assert Image.open(figure).tobytes() == assistant.explain(*asked).tobytes()


@pytest.mark.parametrize(
    "decoding", [{"beams": 3, "max_tokens": 2}, {"temperature": 2, "top_p": 0.9, "seed": 5}]
)
def test_decoding_options(ask, assistant, pictures, decoding):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in decoding.items()]
    expected = assistant.answer(pictures[0], QUESTION, **decoding)
    assert expected != assistant.answer(pictures[0], QUESTION)
    assert ask(assistant, pictures[0], QUESTION, *flags) == [expected]


def test_a_model_that_cannot_write_ranks_and_needs_no_picture_if_it_reads_none(ask, tmp_path):
    model = tiny_raanet(ToyCorpus(options=True), decoder="discriminative", reads="text")
    ranker = loaded(model, tmp_path)
    assert "give --options" in ask(ranker, "-", QUESTION)
    options, history, expected = ["red", "blue", "two"], [], []
    for question in QUESTION, "how many?":
        scores = dict(zip(options, ranker.rank(None, question, options, history), strict=True))
        best_first = sorted(options, key=scores.get, reverse=True)
        expected += [f"{scores[option]:8.3f}  {option}" for option in best_first]
        history.append((question, best_first[0]))
    assert ask(ranker, "-", "--options", *options, typed=f"{QUESTION}\nhow many?") == expected


def test_imported_regions_are_drawn_in_their_boxes_beside_a_computed_grid(
    ask, drawing, assistant, pictures, tmp_path
):
    corpus = ToyCorpus()
    grid = assistant.processor.extractor([pictures[0]])[0]["grid"]
    corpus.features = {"patches": FeatureSpec(6, None, {"name": "imported"})}
    corpus.features |= assistant.model.features
    corpus.dialogs = [replace(d, features=d.features | {"grid": grid}) for d in corpus.dialogs]
    mixed, rows = loaded(tiny_raanet(corpus), tmp_path), corpus.dialogs[0].features["patches"]
    corners = [[0, 0, 320, 120], [160, 240, 640, 480], [64, 48, 128, 96]]
    (file := tmp_path / "f.tsv").write_text(tsv_line(pictures[0].stem, rows, corners))

    flags = "--features", f"patches={file}", "--explain", tmp_path / "a.jpg"
    expected = mixed.answer({"patches": rows, "grid": grid}, QUESTION)
    assert ask(mixed, pictures[0], QUESTION, *flags) == [expected]
    boxes = drawing.call_args.args[4]
    shares = [[0, 0, 0.5, 0.25], [0.25, 0.5, 1, 1], [0.1, 0.1, 0.2, 0.2]]
    np.testing.assert_allclose(boxes["patches"], shares)
    assert len(boxes["grid"]) == 4
    assert "give --features patches=FILE" in ask(mixed, pictures[0], QUESTION)
    assert f"no features for image {pictures[1]}" in ask(mixed, pictures[1], QUESTION, *flags)


def test_a_chat_about_an_album_prints_and_keeps_calls_and_memories(
    ask, drawing, crossmod, albums, tmp_path, monkeypatch
):
    assistant, (dialog,) = crossmod(albums, protocol="end-to-end"), ShardSet(albums).read([0])
    for name in set(dialog.images):
        draw(name).save(tmp_path / f"{name:0>12}.png")
    memory = dialog.album.memories[0]
    calls = [
        Call("SEARCH", {"activity": memory.activities, "location": memory.location["place"]}),
        Call("GET_INFO", {}, ("time",), (memory.id,)),
        Call("SEARCH", {"participant": ("Nobody", "Else")}),
    ]

    def detokenize(prompt, tokens):  # an untrained model makes no calls of its own
        answer = f"reply {prompt.round}" if prompt.after_call else None
        return replace(prompt.turn, call=calls[prompt.round], answer=answer)

    monkeypatch.setattr(assistant.model, "detokenize", detokenize)
    album = albums / "graphs.json", "--graph-id", dialog.album.id, "--images", tmp_path
    flags = "--max-tokens", 2, "--explain", tmp_path / "a.pdf"
    lines = ask(assistant, *album, *flags, typed="show it\nwhen was it?\nany others?")
    slots = f"activity={memory.activities[0]}; location={memory.location['place']}"
    assert lines[0] == f"call   SEARCH {slots}"
    assert lines[1].startswith(f"found  #{memory.id} {memory.location['place']}")
    assert lines[-7:] == [
        "reply 0",
        f"call   GET_INFO time?; #{memory.id}",
        lines[1],
        "reply 1",
        "call   SEARCH participant=Nobody, Else",
        "found  nothing",
        "reply 2",
    ]
    explanation, prompt, answer, photos, _ = drawing.call_args.args
    assert [turn.call for turn in prompt.dialog.turns] == calls
    assert (answer, prompt.dialog.turns[1].shown) == ("reply 2", (memory.id,))
    ids = [memory.id for memory in dialog.album.memories]
    assert [int(photo.stem) for photo in photos] == list(map(int, dialog.images))
    assert {frozenset(weights) for weights in explanation.memories.values()} == {frozenset(ids)}
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("{picture} --explain {picture}", "would overwrite the picture"),
        ("{picture} --beams 0", "beams must be"),
        ("{picture} --beams 2 --options a b", "ranked, not written"),
        ("{picture} --images .", "go with an album"),
        ("{picture} --features grid=f.h5", "no imported features"),
        ("{albums}/graphs.json --graph-id test-0", "takes no memory graph"),
        ("-", "give an image"),
    ],
)
def test_a_mistake_is_named_before_the_chat_starts(
    ask, assistant, pictures, albums, arguments, cause
):
    assert cause in ask(assistant, *arguments.format(picture=pictures[0], albums=albums).split())
