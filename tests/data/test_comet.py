import json
import re
from pathlib import Path

import numpy as np
import pytest

from seesay.dialog import Call, Memory, Result
from seesay.errors import SeesayError
from seesay.tasks.comet.formats import parse_album
from seesay.tasks.comet.generated import SCENES, GeneratedComet, draw
from seesay.vision import Extractor
from tests.data.helpers import write_json


def test_real_dialogs_take_their_call_from_the_user_frame(shared_data, prepared):
    path = shared_data / "comet/mem_dials_test_rebuilt.json"
    dialogs = list(prepared("comet", dialogs=path, text_only=True))
    without_call = 0
    for ours, theirs in zip(dialogs, json.loads(path.read_text())["dialogue_data"], strict=True):
        for turn, entry in zip(ours.turns, theirs["dialogue"], strict=True):
            said = entry["transcript_annotated"][0]["act_attributes"]
            assert turn.answer == entry["system_transcript"].strip()
            if entry["api_call"]["call_type"] == "None":
                without_call += turn.call is None and turn.result is None
                continue
            assert f"API_CALL_TYPE.{turn.call.type}" == entry["api_call"]["call_type"]
            assert list(turn.call.memories) == said["memories"]
            assert turn.call.slots.keys() == said["slot_values"].keys()
            assert None not in turn.call.slots.get("participant", ())
            assert (
                list(turn.result.memories) == entry["api_result"]["results"]["retrieved_memories"]
            )
    assert without_call > 50


def test_a_real_get_info_turn(shared_data, prepared):
    shards = prepared("comet", dialogs=shared_data / "comet/mem_dials_mini.json", text_only=True)
    turn = shards.read([0])[0].turns[2]
    [memory] = turn.shown
    assert turn.call == Call("GET_INFO", {}, ("time",), (memory,))
    assert turn.result.status == "INFO_FOUND" and list(turn.result.info[memory]) == ["time"]


def test_the_real_toy_graph(shared_data):
    graph = json.loads((shared_data / "comet/mini_set_0_memory_graph.json").read_text())
    album = parse_album(graph)
    assert (album.id, len(album.memories), album.trips) == ("0", 4, ())
    for ours, theirs in zip(album.memories, graph["memories"], strict=True):
        known = {key: value for key, value in theirs["location"]["geo_tag"].items() if value}
        assert (ours.time, ours.location) == (theirs["time"], known)
        assert list(ours.participants) == [person["name"] for person in theirs["participant"]]


def graph(name, positions):
    memories = [
        {"memory_id": 70, "media": [{"media_id": 9}], "participant": [None, {"name": "Amy"}]},
        {"memory_id": 50, "time": "2021-04-10 10:00:00"},
    ]
    groups = [{"days": [{"events": [{"memories": positions}]}]}]
    return {"memory_graph_id": name, "memories": memories, "memory_groups": groups}


def share(number, graph_name, memory):
    frames = [{"act_attributes": {"slot_values": [], "request_slots": {}, "memories": [memory]}}]
    turn = {
        "turn_idx": 0,
        "transcript": "Send it.",
        "transcript_annotated": frames,
        "system_transcript": "Sent.",
        "system_transcript_annotated": [],
        "api_call": {"call_type": "API_CALL_TYPE.SHARE", "parameters": {}},
        "api_result": {"status": "API_STATUS.SHARED", "results": {"retrieved_memories": [memory]}},
    }
    return {"dialogue_idx": number, "memory_graph_id": graph_name, "dialogue": [turn]}


def test_graphs_and_dialogs_must_fit_together(tmp_path, prepared):
    graphs = [
        write_json(tmp_path / "bare.json", graph("a", [1, 0])),
        write_json(tmp_path / "list.json", [graph("b", [70, 50])]),
    ]
    records = [share(1, "a", 50), share(2, "a", 51), share(3, "b", 50)]
    dialogs = write_json(tmp_path / "dialogs.json", {"dialogue_data": records})
    with pytest.raises(SeesayError) as error:
        prepared("comet", dialogs=dialogs, graphs=graphs, text_only=True)
    for fault in ["graph b: an event lists 70", "graph a has no memory 51", "memory_graph_id 'b'"]:
        assert fault in str(error.value)

    [kept] = prepared("comet", dialogs=dialogs, graphs=graphs, text_only=True, skip_bad=True)
    assert kept.turns[0].result == Result("SHARED", (50,))
    assert kept.album.trips == ((((1, 0),),),)
    assert kept.album.memories[0] == Memory(70, "9", participants=("Amy",))
    with pytest.raises(SeesayError, match="give --graphs, or --text-only"):
        prepared("comet", dialogs=dialogs)


def test_times_take_one_form_and_ambiguous_ones_are_refused():
    def time(text):
        album = parse_album({"memory_graph_id": 0, "memories": [{"memory_id": 0, "time": text}]})
        return album.memories[0].time

    assert time("2021-04-10T10:00") == "2021-04-10 10:00:00"
    with pytest.raises(ValueError, match="memory 0 has the time '04/10/2021'"):
        time("04/10/2021")


def generate(**settings):
    return list(GeneratedComet(train=30, **settings).read("train").dialogs.values())


def groups(album):
    days = [day for trip in album.trips for day in trip]
    return {
        "event": [set(event) for day in days for event in day],
        "day": [set().union(*day) for day in days],
        "trip": [{p for day in trip for event in day for p in event} for trip in album.trips],
    }


def test_only_the_named_group_identifies_the_other_photo():
    levels = []
    for dialog in generate():
        album, by_level = dialog.album, groups(dialog.album)
        assert not any(memory.time for memory in album.memories)
        assert sorted(p for event in by_level["event"] for p in event) == list(range(100))
        for turn in dialog.turns:
            pattern = r"the other photo from the (\w+) (?:of|with) (the \w+)"
            if found := re.search(pattern, turn.question):
                level, subject = found.groups()
                [named] = [p for p, m in enumerate(album.memories) if m.narration == subject]
                [[other]] = [group - {named} for group in by_level[level] if named in group]
                assert turn.call.memories == (album.memories[other].id,)
                assert turn.kind == f"group_{level}"
                if smaller := {"day": "event", "trip": "day"}.get(level):
                    assert {named} in by_level[smaller]
                levels.append(level)
    assert len(levels) == 300 and min(map(levels.count, by_level)) > 30


@pytest.mark.parametrize("timestamps", [False, True])
def test_results_obey_their_calls(timestamps):
    def fits(memory, slots):
        return (
            set(slots.get("participant", ())) <= set(memory.participants)
            and set(slots.get("activity", ())) <= set(memory.activities)
            and slots.get("location") in (None, memory.location["place"])
            and memory.time.startswith(slots.get("time", ""))
        )

    types = set()
    for dialog in generate(timestamps=timestamps):
        by_id, mentioned, filters = {m.id: m for m in dialog.album.memories}, set(), {}
        for call, result in ((turn.call, turn.result) for turn in dialog.turns):
            types.add(call.type)
            about = by_id[call.memories[0]] if call.memories else None
            if call.type in ("GET_INFO", "SHARE"):
                assert result.memories == call.memories
                for slot in call.request_slots:
                    assert result.info == {about.id: {slot: getattr(about, slot)}}
            elif when := about and call.slots.get("time"):
                for memory in map(by_id.get, result.memories if timestamps else ()):
                    assert memory.time[:10] == about.time[:10]
                    assert (memory.time < about.time) == (when == "right before")
            else:
                filters = {"location": about.location["place"]} if about else call.slots | filters
                possible = {n for n, memory in by_id.items() if fits(memory, filters)} - mentioned
                assert set(result.memories) <= possible and bool(result.memories) == bool(possible)
            mentioned |= set(result.memories)
    assert types == {"SEARCH", "REFINE_SEARCH", "GET_RELATED", "GET_INFO", "SHARE"}


def test_generated_files_read_as_comet_with_a_row_for_each_memory(tmp_path, prepared, tiny_vit):
    features = [f"cls={tiny_vit}"]
    made = prepared("comet-generated", train=2, timestamps=True, features=features)
    for number in range(len(SCENES)):
        draw(str(number)).save(tmp_path / f"COCO_train2014_{number:012d}.png")
    folder = Path(made.url)
    files = {"dialogs": folder / "dialogs.json", "graphs": [str(folder / "graphs.json")]}
    read = prepared("comet", **files, images=[str(tmp_path)], features=features)
    assert len(read) == 20 and list(read) == list(made)

    [dialog] = read.read([19])
    alone = Extractor(read.features)([draw(memory.image) for memory in dialog.album.memories])
    expected = np.concatenate([rows["cls"] for rows in alone])
    np.testing.assert_allclose(dialog.features["cls"], expected, atol=2e-3)
