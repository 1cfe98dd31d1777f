"""Memory graphs, calls on them, and calls as tokens."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seesay.dialog import Album, Call, Dialog, Memory, Prompt, Result, Turn
from seesay.errors import SeesayError
from seesay.inference.generation import Decoding, generate
from seesay.inference.ranking import rank
from seesay.models.crossmod import CrossModConfig, FlanT5
from seesay.models.crossmod.albums import Kind, album_graph
from seesay.tasks.comet.album import run_call
from seesay.tasks.comet.published import Comet
from tests.models.helpers import examples, prefill
from tests.models.small_crossmod import Dialogs, album_dialogs, picture_dialogs, small_crossmod

HOME, PARK = {"place": "Home"}, {"place": "Park", "city": "Oslo"}
ALBUM = Album(
    "a",
    (
        Memory(10, time="2020-04-01 09:00:00", location=HOME, participants=("Amy", "Jo")),
        Memory(11, time="2020-04-01 09:10:00", location=HOME, participants=("Amy",)),
        Memory(12, time="2020-04-02 12:00:00", location=PARK, activities=("skiing",)),
        Memory(13, time="2021-05-08 20:42:00", location=HOME, activities=("skiing",)),
    ),
    trips=((((0, 1),), ((2,),)), (((3,),),)),
)


@pytest.fixture(scope="module")
def text_model(tiny_t5):
    turn = Turn("?", "!", call=Call("SEARCH", {"participant": ("Zoë", "{<~>}")}))
    config = CrossModConfig(t5=tiny_t5, reads="text", protocol="joint")
    return FlanT5.create(config, Dialogs([Dialog("", (turn,))])).eval()


def test_a_graph_has_the_edges_of_its_hierarchy():
    def edges(hierarchy):
        graph = album_graph(ALBUM, hierarchy)
        names = [
            name if kind is Kind.ATTRIBUTE else f"{kind.name[0]}{name}"
            for kind, name in zip(graph.kinds, graph.names, strict=True)
        ]
        return {frozenset((names[a], names[b])) for a, b in graph.edges}

    def parse(text):
        return {frozenset(pair.split("+")) for pair in text.split()}

    expected = parse("M0+Amy M0+Jo M1+Amy M0+Home M1+Home M3+Home M2+skiing M3+skiing")
    expected |= parse("M0+2020-04-01 M1+2020-04-01 M2+2020-04-02 M3+2021-05-08")
    expected |= {frozenset(("M2", "Park, Oslo"))}
    assert edges("none") == expected
    expected |= parse("M0+E0 M1+E0 M2+E1 M3+E2")
    assert edges("event") == expected
    expected |= parse("M0+D0 M1+D0 M2+D1 M3+D2 E0+D0 E1+D1 E2+D2 D0+D1 D1+D2")
    assert edges("day") == expected
    assert edges("trip") == expected | parse("M0+T0 M1+T0 M2+T0 M3+T1 D0+T0 D1+T0 D2+T1 T0+T1")


@pytest.mark.parametrize(
    ("call", "found"),
    [
        (Call("SEARCH", {"participant": ("amy", "Jo")}), (10,)),
        (Call("SEARCH", {"time": "2020-04", "activity": ("skiing",)}), (12,)),
        (Call("SEARCH", {"location": "Home"}), (10, 11)),
        (Call("SEARCH", {"time": "2019"}), ()),
        (Call("SEARCH", {"weather": "fine"}), ()),
        (Call("REFINE_SEARCH", {"time": "2020", "location": "Park"}), (11,)),
        (Call("GET_RELATED", {"time": "right after"}, memories=(10,)), (11,)),
        (Call("GET_RELATED", {"time": "right before"}, memories=(10,)), ()),
        (Call("GET_RELATED", {"time": "on the same day"}, memories=(11,)), (10,)),
        (Call("GET_RELATED", request_slots=("location",), memories=(11,)), (13,)),
        (Call("GET_RELATED", memories=(12,)), (13,)),
    ],
)
def test_searches_follow_the_simulator(call, found):
    earlier = Turn("", call=Call("SEARCH", {"location": "Home"}), shown=(10,))
    status = "SEARCH_FOUND" if found else "SEARCH_NOT_FOUND"
    assert run_call(ALBUM, call, [earlier]) == Result(status, found)


def test_info_and_sharing():
    info = run_call(ALBUM, Call("GET_INFO", {}, ("location", "time"), (12,)), [])
    assert info == Result(
        "INFO_FOUND", (12,), {12: {"location": PARK, "time": "2020-04-02 12:00:00"}}
    )
    assert run_call(ALBUM, Call("SHARE", memories=(13, 10)), []) == Result("SHARED", (13, 10))


def written_and_read(model, prompt):
    (tokens,) = model.tokenize([prompt])
    return model.detokenize(prompt, tokens.target())


def test_awkward_values_come_back_whole(text_model):
    slots = {"participant": ("Zoë", "{<~>}", "<extra_id_4>"), "location": "a, b = [c] </s>"}
    turn = Turn("q", "It is <extra_id_1>.", call=Call("GET_RELATED", slots, ("time",), (12, 10)))
    assert written_and_read(text_model, Prompt(Dialog("", (turn,), album=ALBUM), 0)) == turn


def test_real_calls_come_back_whole_with_no_album(text_model, shared_data):
    file = shared_data / "comet" / "mem_dials_mini.json"
    dialogs = Comet(dialogs=str(file), text_only=True).read("").dialogs.values()
    prompts = examples(text_model, dialogs)
    assert sum(bool(prompt.turn.call and prompt.turn.call.memories) for prompt in prompts) > 5
    for prompt in prompts:
        assert written_and_read(text_model, prompt).call == prompt.turn.call


@given(data=st.data())
def test_any_tokens_are_read_and_name_only_memories_that_exist(text_model, data):
    vocabulary, special = text_model.vocabulary, text_model.special
    choices = [special.slot, special.value, special.request, special.memory, vocabulary.answer]
    choices += special.aliases[:7]
    tokens = vocabulary.encode(["share"])["share"] + data.draw(st.lists(st.sampled_from(choices)))
    call = text_model.detokenize(Prompt(Dialog("", (Turn("q"),), album=ALBUM), 0), tokens).call
    assert call is None or set(call.memories) <= {10, 11, 12, 13}


def test_an_untrained_model_that_starts_to_name_a_memory_names_a_real_one(monkeypatch):
    dialogs = album_dialogs()
    model = small_crossmod(dialogs, protocol="end-to-end", pointer=False)
    allowed = model.allowed_tokens
    forced = [*model.tokenize_texts(["share"])[0], model.special.memory]

    def forcing(prompt, tokens):
        in_prefix = len(tokens) < len(forced) and not prompt.after_call
        return [forced[len(tokens)]] if in_prefix else allowed(prompt, tokens)

    monkeypatch.setattr(model, "allowed_tokens", forcing)
    for seed in range(5):
        decoding = Decoding(max_tokens=3, temperature=2, seed=seed)
        for dialog, turn in zip(
            dialogs, generate(model, [Prompt(d, 0) for d in dialogs], 2, decoding), strict=True
        ):
            assert turn.shown in [(memory.id,) for memory in dialog.album.memories]


@pytest.mark.parametrize("protocol", ["joint", "official"])
def test_replies_are_scored_after_the_call(protocol):
    dialog = album_dialogs()[0]
    model, turn = small_crossmod([dialog], protocol=protocol), dialog.turns[1]

    def score(call, result):
        return rank(model, [Prompt(dialog, 1).following(call, result)], [[turn.answer]])[0][0]

    true = score(turn.call, turn.result)
    assert true != score(Call("SHARE"), turn.result)
    assert (true == score(turn.call, Result("SHARED"))) == (protocol == "joint")


@pytest.mark.parametrize("structure", ["masked", "mean", "none"])
def test_groups_reach_the_pointer_only_through_the_edges(structure):
    dialog = album_dialogs()[1]
    model = small_crossmod([dialog], protocol="joint", structure=structure, hierarchy="event")
    size = len(dialog.album.memories)
    shifted = tuple(
        tuple(tuple(tuple((p + 1) % size for p in event) for event in day) for day in trip)
        for trip in dialog.album.trips
    )
    regrouped = replace(dialog, album=replace(dialog.album, trips=shifted))
    first, second = prefill(model, [Prompt(dialog, 0), Prompt(regrouped, 0)]).pointers
    assert torch.allclose(first, second, atol=1e-5) == (structure == "none")


def test_attention_covers_each_memory():
    dialog = album_dialogs()[0]
    seen = small_crossmod([dialog], protocol="joint").explain(Prompt(dialog, 2))
    assert list(seen.memories) == ["history", "utterance", "pointer"] and len(seen.history) == 3
    for weights in seen.memories.values():
        assert list(weights) == [memory.id for memory in dialog.album.memories]
        assert sum(weights.values()) == pytest.approx(1)


def test_data_and_settings_that_do_not_fit_are_refused(tiny_t5):
    albums, pictures = Dialogs(album_dialogs()), Dialogs(picture_dialogs())
    for settings, corpus, advice in [
        ({}, albums, "set model.protocol to joint"),
        ({"protocol": "joint"}, pictures, "set model.protocol to null"),
        ({"protocol": "joint"}, albums, "set model.feature to cls"),
    ]:
        with pytest.raises(SeesayError, match=advice):
            FlanT5.create(CrossModConfig(t5=tiny_t5, **settings), corpus)

    model = small_crossmod(albums, protocol="joint")
    for dialog in (pictures[0], replace(albums[0], features=albums[1].features)):
        with pytest.raises(SeesayError, match="one row of features for each memory"):
            prefill(model, [Prompt(dialog, 0)])
