"""Random albums, and dialogs about them with the calls of COMET's simulator.

Nothing but the groups and the timestamps ties an album's photos together.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import islice
from typing import Annotated

import msgspec
from PIL import Image, ImageDraw

from seesay.dialog import Album, Call, Dialog, Memory, Result, Trip, Turn
from seesay.errors import SeesayError, require_positive
from seesay.tasks import Flag
from seesay.tasks.comet.album import (
    LIST_SLOTS,
    MOST_FOUND,
    MOST_MEMORIES,
    Slots,
    run_call,
    search,
    slot_values,
)
from seesay.tasks.comet.formats import format_album, format_dialog
from seesay.tasks.comet.metrics import CometMetrics
from seesay.tasks.task import Generated, Reading

PEOPLE = ("Amy", "Ben", "Carla", "Dev", "Elena", "Femi", "Gus", "Hana")
PLACES = ("Home", "River Park", "Old Town", "North Beach", "Pine Lake", "City Square", "Hill Farm")
ACTIVITIES = ("hiking", "cooking", "swimming", "skiing", "dancing", "fishing", "camping", "sailing")
# Each is in at most one photo of an album, so that it names that photo.
SUBJECTS = (
    "dog", "cat", "horse", "cake", "kite", "train", "bridge", "piano", "tent", "bus", "pizza",
    "castle", "rainbow", "bicycle", "elephant", "fountain", "guitar", "lighthouse", "snowman",
    "tractor", "waterfall", "zebra", "balloon", "windmill",
)  # fmt: skip
SCENES = ACTIVITIES + SUBJECTS  # a photo's `media_id` is its position here

# A trip's shape is the number of photos in each event of each day. These two make sure of a
# trip, a day and an event that hold exactly two photos.
FIRST_SHAPES = ([[1], [1]], [[1, 1], [2, 1]])
LEAST_MEMORIES = sum(sum(day) for shape in FIRST_SHAPES for day in shape)

WORDING = {"participant": "with {}", "location": "at {}", "activity": "of {}", "time": "from {}"}
GROUP_WORDING = {"event": "the event with", "day": "the day of", "trip": "the trip with"}
MOST_GROUP_TURNS = 10

Riddle = tuple[str, Memory, Memory]  # a group's level, the photo that names it, and its other one


@dataclass(frozen=True, kw_only=True)
class GeneratedComet(Generated):
    """Make albums and dialogs in COMET's format, in three splits."""

    name, metrics, pools_features = "comet-generated", CometMetrics, True

    train: Annotated[int, Flag("albums")] = 300
    memories: Annotated[int, Flag("in an album")] = 100
    dialogs_per_album: int = 10
    groups_only: Annotated[bool, Flag("ask only what an event, day or trip answers")] = False
    # With them, a model can tell the groups without being given them.
    timestamps: Annotated[bool, Flag("do not withhold the times")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("dialogs_per_album", self.dialogs_per_album)
        if not LEAST_MEMORIES <= self.memories <= MOST_MEMORIES:
            raise SeesayError(
                f"memories is {self.memories}: give {LEAST_MEMORIES} to {MOST_MEMORIES}"
            )

    def default_features(self) -> tuple[str, ...]:
        return ("cls",)

    def read(self, split: str) -> Reading:
        rng = random.Random(f"albums {split} {self.seed}")
        names = (f"{split}-{number}" for number in range(self.sizes()[split]))
        albums = [make_album(name, self.memories, self.timestamps, rng) for name in names]
        about = (album for album in albums for _ in range(self.dialogs_per_album))
        talk = make_group_turns if self.groups_only else make_turns
        dialogs = [Dialog(str(n), talk(a, rng), album=a) for n, a in enumerate(about)]
        files = {
            "dialogs.json": {"split": split, "dialogue_data": [format_dialog(d) for d in dialogs]},
            "graphs.json": [format_album(album) for album in albums],
        }
        extras = {name: msgspec.json.encode(content) for name, content in files.items()}
        return Reading({dialog.id: dialog for dialog in dialogs}, [], draw, extras)


def make_album(name: str, size: int, timestamps: bool, rng: random.Random) -> Album:
    trips = _make_trips(size, rng)
    scenes = [rng.choice(ACTIVITIES) for _ in range(size)]
    for (_, pair), subject in zip(pairs(trips), rng.sample(SUBJECTS, len(SUBJECTS)), strict=False):
        scenes[rng.choice(pair)] = subject
    times = _make_times(trips, rng)
    memories = tuple(
        Memory(
            id=number,
            image=str(SCENES.index(scene)),
            time=str(times[position]) if timestamps else "",
            location={"place": rng.choice(PLACES)},
            participants=tuple(rng.sample(PEOPLE, rng.randint(1, 3))),
            activities=(scene if scene in ACTIVITIES else f"seeing the {scene}",),
            narration=scene if scene in ACTIVITIES else f"the {scene}",
        )
        for position, (number, scene) in enumerate(
            zip(rng.sample(range(1_000_000, 2_000_000), size), scenes, strict=True)
        )
    )
    return Album(name, memories, trips)


def pairs(trips: tuple[Trip, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each group of exactly two photos that no smaller group joins: its level, and the two."""
    for trip in trips:
        if [[len(event) for event in day] for day in trip] == [[1], [1]]:
            yield "trip", trip[0][0] + trip[1][0]
        for day in trip:
            if [len(event) for event in day] == [1, 1]:
                yield "day", day[0] + day[1]
            yield from (("event", event) for event in day if len(event) == 2)


def draw(media_id: str) -> Image.Image:
    """A stand-in for a photo: a shape and colours of its own for each scene."""
    rng = random.Random(f"scene {media_id}")
    paper, ink = (tuple(rng.randbytes(3)) for _ in range(2))
    picture = Image.new("RGB", (224, 224), paper)
    ImageDraw.Draw(picture).regular_polygon((112, 112, 90), rng.randint(3, 8), fill=ink)
    return picture


def _make_trips(size: int, rng: random.Random) -> tuple[Trip, ...]:
    unused = iter(rng.sample(range(size), size))  # so that position tells nothing
    trips: list[Trip] = []
    while True:
        shape = FIRST_SHAPES[len(trips)] if len(trips) < len(FIRST_SHAPES) else _shape(rng)
        days = [tuple(filter(None, [tuple(islice(unused, n)) for n in day])) for day in shape]
        if not any(days):
            return tuple(trips)
        trips.append(tuple(filter(None, days)))


def _shape(rng: random.Random) -> list[list[int]]:
    if rng.random() < 0.4:
        return FIRST_SHAPES[0]
    days = ([1, 1], [1, 1], [2, 1], [3, 2], [1, 3, 1], [4])
    return rng.choices(days, k=rng.randint(2, 3))


def _make_times(trips: tuple[Trip, ...], rng: random.Random) -> dict[int, datetime]:
    times, date = {}, datetime(2019, 1, 1)
    for trip in trips:
        date += timedelta(days=rng.randint(10, 90))
        for day in trip:
            date += timedelta(days=1)
            for slot, event in enumerate(day):
                for order, position in enumerate(event):
                    times[position] = date + timedelta(hours=9 + 4 * slot, minutes=10 * order)
    return times


def make_turns(album: Album, rng: random.Random) -> tuple[Turn, ...]:
    user = _User(album, rng)
    later = [user.refine, user.related, user.info, user.share]
    steps: list[Callable[[], None]] = [user.search, *rng.sample(later, rng.randint(2, 4))]
    steps.sort(key=lambda step: step not in (user.search, user.refine))  # it narrows the search
    steps.insert(rng.randint(2, len(steps)), lambda: user.by_group(rng.choice(_riddles(album))))
    for step in steps:
        step()
    return tuple(user.turns)


def make_group_turns(album: Album, rng: random.Random) -> tuple[Turn, ...]:
    user, riddles = _User(album, rng), _riddles(album)
    for riddle in rng.sample(riddles, min(len(riddles), MOST_GROUP_TURNS)):
        user.by_group(riddle)
    return tuple(user.turns)


def _riddles(album: Album) -> list[Riddle]:
    return [
        (level, album.memories[named], album.memories[other])
        for level, pair in pairs(album.trips)
        for named, other in (pair, pair[::-1])
        if album.memories[named].narration not in ACTIVITIES
    ]


class _User:
    def __init__(self, album: Album, rng: random.Random) -> None:
        self.album, self.rng = album, rng
        self.turns: list[Turn] = []
        self.latest: Sequence[Memory] = ()  # the photos last spoken of

    def search(self) -> None:
        slots, words = self._new_filter(known={})
        self._find(f"Show me photos {words}.", Call("SEARCH", slots))

    def refine(self) -> None:
        searched = self.turns[-1].call
        slots, words = self._new_filter(searched.slots if searched else {})
        self._find(f"Any more of those, {words}?", Call("REFINE_SEARCH", slots))

    def related(self) -> None:
        memory, it = self._point()
        if when := self.rng.choice(["right before", "right after", None]):
            call = Call("GET_RELATED", {"time": when}, memories=(memory.id,))
            self._find(f"What came {when} {it}?", call)
        else:
            call = Call("GET_RELATED", request_slots=("location",), memories=(memory.id,))
            self._find(f"What else do I have from the same place as {it}?", call)

    def info(self) -> None:
        self._tell(*self._point(), "get_info")

    def share(self) -> None:
        self._share(*self._point(), "share")

    def by_group(self, riddle: Riddle) -> None:
        """Refers to a photo that only its event, day or trip identifies."""
        level, named, other = riddle
        words = f"the other photo from {GROUP_WORDING[level]} {named.narration}"
        self.rng.choice([self._share, self._tell])(other, words, f"group_{level}")

    def _new_filter(self, known: Slots) -> tuple[Slots, str]:
        values = slot_values(self.rng.choice(self.album.memories))
        name = self.rng.choice([name for name in values if name not in known])
        value = self.rng.choice(values[name])
        slots = {name: (value,) if name in LIST_SLOTS else value}
        return slots, WORDING[name].format(value)

    def _point(self) -> tuple[Memory, str]:
        index = self.rng.randrange(len(self.latest))
        names = ["that photo"] if len(self.latest) == 1 else ["the first one", "the second one"]
        return self.latest[index], names[index]

    def _find(self, question: str, call: Call) -> None:
        found = search(self.album, call, self.turns)
        shown = self.rng.sample(found, min(len(found), self.rng.randint(1, MOST_FOUND)))
        reply = " and ".join(f"one of {m.narration} at {m.location['place']}" for m in shown)
        result = Result("SEARCH_FOUND" if shown else "SEARCH_NOT_FOUND", tuple(m.id for m in shown))
        answer = f"Here is {reply}." if shown else "I found nothing like that."
        self._say(Turn(question, answer, kind=call.type.lower(), call=call, result=result), shown)

    def _tell(self, memory: Memory, words: str, kind: str) -> None:
        if memory.time and self.rng.random() < 0.5:
            slot, ask, answer = "time", "When", f"It was taken on {memory.time[:10]}."
        else:
            slot, ask, answer = "location", "Where", f"It was taken at {memory.location['place']}."
        call = Call("GET_INFO", request_slots=(slot,), memories=(memory.id,))
        self._say(Turn(f"{ask} was {words} taken?", answer, kind=kind, call=call), [memory])

    def _share(self, memory: Memory, words: str, kind: str) -> None:
        call = Call("SHARE", memories=(memory.id,))
        self._say(Turn(f"Share {words}.", "I have shared it.", kind=kind, call=call), [memory])

    def _say(self, turn: Turn, shown: Sequence[Memory]) -> None:
        assert turn.call
        result = turn.result or run_call(self.album, turn.call, self.turns)
        self.turns.append(replace(turn, result=result, shown=result.memories))
        self.latest = shown or self.latest
