"""`seesay score`, on the official scorers' figures and on small files."""

import json
import subprocess
import sys

import pytest
from pytest import approx

from seesay_cli.main import main

GOLDEN = {
    "visdial": {"--dialogs": "dialogs.json", "--ranks": "ranks.json", "--dense": "dense.json"},
    "comet": {
        "--dialogs": "dialogs.json",
        "--dst": "pred_dst.json",
        "--responses": "pred_response.json",
    },
}


def golden(shared_data, task):
    """The command's arguments, and the official figures."""
    folder = shared_data / "golden" / task
    files = [f"{option}={folder / name}" for option, name in GOLDEN[task].items()]
    return ["score", task, *files], json.loads((folder / "expected.json").read_bytes())


def test_visdial_gives_the_official_figures(seesay, shared_data):
    arguments, expected = golden(shared_data, "visdial")
    assert seesay(*arguments) == (approx(expected["metrics"], abs=1e-5), "")


def test_comet_gives_the_official_figures(seesay, shared_data):
    arguments, expected = golden(shared_data, "comet")
    metrics, notes = seesay(*arguments)
    assert 0 < metrics.pop("sacrebleu") < 100
    assert (metrics, notes) == (approx(expected["dst"] | expected["response"], abs=1e-5), "")


def test_scoring_imports_nothing_slow():
    code = "import sys, seesay_cli.main as cli;cli.build_parser(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "seesay.tasks.comet.bleu" in modules
    assert not {"torch", "transformers", "nltk", "scipy", "ray"} & set(modules)


def ranked(ranks, round_id=1, image_id=7):
    return {"image_id": image_id, "round_id": round_id, "ranks": ranks}


@pytest.fixture
def visdial(write):
    """The arguments for one dialog of two rounds. The true options are the second and the first."""

    def arguments(entries, hidden=False):
        labels = [{}, {}] if hidden else [{"answer": n, "gt_index": n} for n in (1, 0)]
        rounds = [{"question": 0, "answer_options": list(range(12))} | label for label in labels]
        data = {
            "questions": ["what"],
            "answers": list("abcdefghijkl"),
            "dialogs": [{"image_id": 7, "caption": "", "dialog": rounds}],
        }
        return [
            "score",
            "visdial",
            f"--dialogs={write({'data': data})}",
            f"--ranks={write(entries)}",
        ]

    return arguments


IN_ORDER = list(range(1, 13))


def test_a_missing_round_ranks_last_and_is_reported(seesay, visdial):
    metrics, notes = seesay(*visdial([ranked(IN_ORDER)]))
    assert metrics == approx({"r@1": 0, "r@5": 0.5, "r@10": 0.5, "mean": 7, "mrr": 7 / 24})
    assert "missing 1 of 2 turns" in notes
    assert "image_id 7, round_id 2" in notes


def test_the_table_has_a_line_for_each_metric(visdial, capsys):
    assert main(visdial([ranked(IN_ORDER, 2), ranked(IN_ORDER, 1)])) == 0
    table = dict(line.split() for line in capsys.readouterr().out.splitlines())
    assert list(table) == ["r@1", "r@5", "r@10", "mean", "mrr"]
    assert table["mrr"] == "0.7500"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (ranked(IN_ORDER), "image_id 7, round_id 1: duplicate"),
        (ranked(IN_ORDER, image_id=8), "image_id 8, round_id 1: the dialogs have no such turn"),
        (ranked(IN_ORDER, 0), "image_id 7, round_id 0: the dialogs have no such turn"),
        (ranked([1] * 12, 2), "image_id 7, round_id 2: no option has rank 2"),
        (ranked(list(range(12)), 2), "image_id 7, round_id 2: no option has rank 12"),
        (ranked([1, 2], 2), "image_id 7, round_id 2: 2 ranks for 12 options"),
        (ranked([0.5] * 12, 2), "image_id 7, round_id 2: Expected `int`"),
        ({"image_id": 7, "ranks": IN_ORDER}, "image_id 7, round_id None: it needs whole numbers"),
    ],
)
def test_faulty_ranks_are_refused_by_id(seesay, visdial, entry, message):
    metrics, error = seesay(*visdial([ranked(IN_ORDER), entry]))
    assert metrics is None
    assert message in error


def test_a_file_full_of_faults_gives_a_short_message(seesay, visdial):
    _, error = seesay(*visdial([ranked(IN_ORDER, image_id=n) for n in range(100, 600)]))
    assert len(error.splitlines()) == 11
    assert error.endswith("and 490 more\n")


def test_hidden_answers_cannot_be_scored(seesay, visdial):
    metrics, error = seesay(*visdial([ranked(IN_ORDER)], hidden=True))
    assert metrics is None
    assert "no true answers" in error


SEARCH, SHARE = "API_CALL_TYPE.SEARCH", "API_CALL_TYPE.SHARE"
REPLY = "Here is the photo you wanted."


def true_turn(number, call_type, **attributes):
    return {
        "turn_idx": number,
        "transcript": "Show me.",
        "transcript_annotated": [{"act_attributes": attributes}],
        "system_transcript": REPLY,
        "system_transcript_annotated": [],
        "api_call": {"call_type": call_type},
        "api_result": {},
    }


def called(number, act, slots=(), memories=()):
    frame = {"act": act, "slots": dict(slots), "request_slots": [], "memories": list(memories)}
    return {"turn_idx": number, "transcript_annotated": [frame]}


RIGHT_SEARCH = called(0, SEARCH, {"participant": ["Jo", "Amy", "Jo"], "time": ["2020"]})
RIGHT_SHARE = called(2, SHARE, memories=["12", 11])


@pytest.fixture
def comet(seesay, write):
    """Scores predictions for a search, a turn without a call, and the sharing of two memories."""
    turns = [
        true_turn(0, SEARCH, slot_values={"participant": ["Amy", "Jo", None], "time": "2020"}),
        true_turn(1, "None"),
        true_turn(2, SHARE, memories=[11, 12]),
    ]
    truth = {"dialogue_data": [{"dialogue_idx": 5, "memory_graph_id": "g", "dialogue": turns}]}

    def score(calls, replies=None, dialog=5):
        dst = {"dialogue_data": [{"dialogue_idx": dialog, "dialogue": calls}]}
        files = [f"--dialogs={write(truth)}", f"--dst={write(dst)}"]
        if replies is not None:
            entries = [{"turn_id": number, "response": text} for number, text in replies]
            files.append(f"--responses={write([{'dialog_id': 5, 'predictions': entries}])}")
        return seesay("score", "comet", *files)

    return score


def test_perfect_predictions_whatever_is_said_of_the_turn_without_a_call(comet):
    calls = [RIGHT_SHARE, called(1, SHARE, memories=["3"]), RIGHT_SEARCH]
    metrics, notes = comet(calls, [(0, REPLY), (1, "No."), (2, REPLY)])
    assert [metrics[k] for k in ("joint_accuracy", "act_f1", "slot_f1", "object_f1")] == [1] * 4
    assert (metrics["bleu"], metrics["sacrebleu"]) == approx((1.1167, 100), abs=1e-4)
    assert notes == ""


def test_slots_count_whole_and_items_count_under_a_wrong_call(comet):
    search = called(0, SHARE, {"participant": ["Amy"], "time": "2020", "location": "Home"})
    metrics, _ = comet([search, called(2, SHARE, memories=["11", "<EOM>"])])
    expected = {"joint_accuracy": 0, "act_rec": 0.5, "slot_rec": 0.5, "slot_prec": 1 / 3}
    expected |= {"slot_f1": 0.4, "object_prec": 0.5, "request_slot_f1": 0}
    assert {name: metrics[name] for name in expected} == approx(expected)
    assert "bleu" not in metrics


@pytest.mark.parametrize(
    "rest", [[], [{"turn_idx": 2}], [{"turn_idx": 2, "transcript_annotated": []}]]
)
def test_missing_and_unparsed_output_counts_as_wrong(comet, rest):
    metrics, notes = comet([RIGHT_SEARCH, *rest], [(0, REPLY)])
    expected = {"joint_accuracy": 0.5, "act_rec": 0.5, "act_prec": 1, "object_rec": 0}
    assert {name: metrics[name] for name in expected} == expected
    assert metrics["bleu"] == approx(1.1167 / 2, abs=1e-4)
    assert "dialog_id 5, turn_id 2" in notes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([RIGHT_SEARCH, RIGHT_SEARCH],), "dialogue_idx 5, turn_idx 0: duplicate"),
        (([RIGHT_SEARCH], None, 6), "dialogue_idx 6, turn_idx 0: the dialogs have no such turn"),
        (([called(3, SHARE)],), "dialogue_idx 5, turn_idx 3: the dialogs have no such turn"),
        (([{"transcript_annotated": [{"act": SHARE}]}],), "turn_idx 0: Object missing required"),
        ((None,), "dialogue_idx 5: `dialogue` is not a list of turns"),
        (([], [(0, "a"), (0, "b")]), "dialog_id 5, turn_id 0: duplicate"),
        (([], [(2, ["a"])]), "dialog_id 5, turn_id 2: Expected `str | null`"),
    ],
)
def test_faulty_calls_and_replies_are_refused_by_id(comet, arguments, message):
    metrics, error = comet(*arguments)
    assert metrics is None
    assert message in error
