"""Random albums, in which nothing but the groups and the timestamps ties photos together."""

import random
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import islice

from PIL import Image, ImageDraw

from seesay.dialog import Album, Memory, Trip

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
