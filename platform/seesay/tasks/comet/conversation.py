"""A random conversation about an album, with the calls of COMET's simulator."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from seesay.album import LIST_SLOTS, MOST_FOUND, Slots, run_call, search, slot_values
from seesay.dialog import Album, Call, Memory, Result, Turn
from seesay.tasks.comet.albums import ACTIVITIES, pairs

WORDING = {"participant": "with {}", "location": "at {}", "activity": "of {}", "time": "from {}"}
GROUP_WORDING = {"event": "the event with", "day": "the day of", "trip": "the trip with"}
MOST_GROUP_TURNS = 10

Riddle = tuple[str, Memory, Memory]  # a group's level, the photo that names it, and its other one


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
