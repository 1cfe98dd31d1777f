"""A random conversation about an album, with the calls of COMET's simulator."""

import random
from collections.abc import Callable, Mapping, Sequence

from seesay.dialog import Album, Call, Memory, Result, Turn
from seesay.tasks.comet.albums import ACTIVITIES, pairs

Slots = Mapping[str, str | tuple[str, ...]]

WORDING = {"participant": "with {}", "location": "at {}", "activity": "of {}", "time": "from {}"}
GROUP_WORDING = {"event": "the event with", "day": "the day of", "trip": "the trip with"}


def make_turns(album: Album, rng: random.Random) -> tuple[Turn, ...]:
    user = _User(album, rng)
    later = [user.refine, user.related, user.info, user.share]
    steps: list[Callable[[], Turn]] = [user.search, *rng.sample(later, rng.randint(2, 4))]
    steps.sort(key=lambda step: step not in (user.search, user.refine))  # it narrows the search
    steps.insert(rng.randint(2, len(steps)), user.by_group)
    return tuple(step() for step in steps)


class _User:
    def __init__(self, album: Album, rng: random.Random) -> None:
        self.album, self.rng = album, rng
        self.filters: Slots = {}
        self.mentioned: list[Memory] = []
        self.latest: Sequence[Memory] = ()  # the photos last spoken of

    def search(self) -> Turn:
        self.filters, words = self._new_filter()
        return self._find(f"Show me photos {words}.", Call("SEARCH", self.filters), self.filters)

    def refine(self) -> Turn:
        slots, words = self._new_filter()
        call = Call("REFINE_SEARCH", slots)
        return self._find(f"Any more of those, {words}?", call, {**slots, **self.filters})

    def related(self) -> Turn:
        memory, it = self._point()
        when = self.rng.choice(["right before", "right after", None])
        if when is None:
            call = Call("GET_RELATED", request_slots=("location",), memories=(memory.id,))
            question = f"What else do I have from the same place as {it}?"
            return self._find(question, call, {"location": memory.location["place"]})
        position = self.album.memories.index(memory)
        [event] = [e for trip in self.album.trips for day in trip for e in day if position in e]
        at = event.index(position)
        around = event[:at] if when == "right before" else event[at + 1 :]
        call = Call("GET_RELATED", {"time": when}, memories=(memory.id,))
        return self._show(f"What came {when} {it}?", call, [self.album.memories[p] for p in around])

    def info(self) -> Turn:
        return self._tell(*self._point(), "get_info")

    def share(self) -> Turn:
        return self._share(*self._point(), "share")

    def by_group(self) -> Turn:
        """Refers to a photo that only its event, day or trip identifies."""
        choices = [
            (level, self.album.memories[named], self.album.memories[other])
            for level, pair in pairs(self.album.trips)
            for named, other in (pair, pair[::-1])
            if self.album.memories[named].narration not in ACTIVITIES
        ]
        level, named, other = self.rng.choice(choices)
        words = f"the other photo from {GROUP_WORDING[level]} {named.narration}"
        return self.rng.choice([self._share, self._tell])(other, words, f"group_{level}")

    def _new_filter(self) -> tuple[Slots, str]:
        values = _slot_values(self.rng.choice(self.album.memories))
        name = self.rng.choice([name for name in values if name not in self.filters])
        value = self.rng.choice(values[name])
        slots = {name: (value,) if name in ("participant", "activity") else value}
        return slots, WORDING[name].format(value)

    def _point(self) -> tuple[Memory, str]:
        index = self.rng.randrange(len(self.latest))
        names = ["that photo"] if len(self.latest) == 1 else ["the first one", "the second one"]
        return self.latest[index], names[index]

    def _find(self, question: str, call: Call, filters: Slots) -> Turn:
        found = [m for m in self.album.memories if _matches(m, filters) and m not in self.mentioned]
        return self._show(question, call, found)

    def _show(self, question: str, call: Call, found: Sequence[Memory]) -> Turn:
        shown = self.rng.sample(found, min(len(found), self.rng.randint(1, 2)))
        reply = " and ".join(f"one of {m.narration} at {m.location['place']}" for m in shown)
        result = Result("SEARCH_FOUND" if shown else "SEARCH_NOT_FOUND", tuple(m.id for m in shown))
        answer = f"Here is {reply}." if shown else "I found nothing like that."
        return self._turn(question, answer, call.type.lower(), call, result, shown)

    def _tell(self, memory: Memory, words: str, kind: str) -> Turn:
        if memory.time and self.rng.random() < 0.5:
            slot, ask, answer = "time", "When", f"It was taken on {memory.time[:10]}."
        else:
            slot, ask, answer = "location", "Where", f"It was taken at {memory.location['place']}."
        call = Call("GET_INFO", request_slots=(slot,), memories=(memory.id,))
        result = Result("INFO_FOUND", (memory.id,), {memory.id: {slot: getattr(memory, slot)}})
        return self._turn(f"{ask} was {words} taken?", answer, kind, call, result, [memory])

    def _share(self, memory: Memory, words: str, kind: str) -> Turn:
        call, result = Call("SHARE", memories=(memory.id,)), Result("SHARED", (memory.id,))
        return self._turn(f"Share {words}.", "I have shared it.", kind, call, result, [memory])

    def _turn(
        self, question: str, answer: str, kind: str, call: Call, result: Result, shown: list[Memory]
    ) -> Turn:
        self.mentioned += shown
        self.latest = shown or self.latest
        return Turn(question, answer, kind=kind, call=call, result=result, shown=result.memories)


def _slot_values(memory: Memory) -> dict[str, tuple[str, ...]]:
    values = {
        "participant": memory.participants,
        "location": (memory.location["place"],),
        "activity": memory.activities,
    }
    return values | {"time": (memory.time[:4],)} if memory.time else values


def _matches(memory: Memory, filters: Slots) -> bool:
    values = _slot_values(memory)
    return all(
        set([wanted] if isinstance(wanted, str) else wanted) <= set(values[name])
        for name, wanted in filters.items()
    )
