"""Which of a record's keys, or of a table's columns, holds what, and their values as text."""

import difflib
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

from seesay.errors import SeesayError

# Each role, and the other names that it commonly has. Of several, the first counts.
ROLES = {
    "id": ("question_id", "qid"),
    "image": (
        *("images", "img", "file", "file_name", "filename"),
        *("image_path", "image_name", "image_file", "img_path", "img_name"),
    ),
    "question": (),
    "answer": ("multiple_choice_answer",),
    "answers": (),
    "kind": ("answer_type",),
    "options": (),
    "caption": (),
    "system": (),
    "turns": ("dialog",),
    "messages": ("conversations", "conversation"),
}
OPTIONAL = ("caption", "options")  # a misspelt one would lose its value unnoticed
KEYS_SHOWN = 20


def folded(key: str) -> str:
    return "_".join(key.lower().split())


class Keys:
    def __init__(self, columns: Mapping[str, str]) -> None:
        if unknown := [role for role in columns if role not in ROLES]:
            raise SeesayError(f"columns: {unknown[0]!r} is not one of {', '.join(ROLES)}")
        self.columns = columns
        taken = set(map(folded, columns.values()))
        usual = {
            role: [n for n in (role, *others) if n not in taken] for role, others in ROLES.items()
        }
        self._names = usual | {role: [folded(name)] for role, name in columns.items()}
        self._roles: dict[tuple[str, ...], dict[str, str]] = {}  # most records have the same keys

    def roles(self, keys: Iterable[str]) -> dict[str, str]:
        """The key that has each role."""
        if (keys := tuple(keys)) not in self._roles:
            self._roles[keys] = self._match(keys)
        return self._roles[keys]

    def by_role(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return {role: record[key] for role, key in self.roles(record).items()}

    def names_in(self, cells: Iterable[str]) -> list[str]:
        """The roles that a row would give, if it were a table's header."""
        names = set(map(folded, cells))
        return [role for role, known in self._names.items() if names.intersection(known)]

    def check_all_found(self, path: Path) -> None:
        found = list(dict.fromkeys(key for keys in self._roles for key in keys))
        for role, name in self.columns.items():
            if found and folded(name) not in map(folded, found):
                raise SeesayError(
                    f"{path} has no {name!r}, which --columns names as the {role}. "
                    f"It has {listed(found)}"
                )

    def _match(self, keys: tuple[str, ...]) -> dict[str, str]:
        names, roles = list(map(folded, keys)), {}
        for role, known in self._names.items():
            if name := next((name for name in known if name in names), None):
                if names.count(name) > 1:
                    raise ValueError(f"{name} is given twice")
                roles[role] = keys[names.index(name)]
        for key in (key for key in keys if key not in roles.values()):
            for meant in difflib.get_close_matches(folded(key), OPTIONAL, 1, 0.85):
                if meant not in roles:
                    raise ValueError(f"unknown key {key!r}: is it {meant!r}?")
        return roles


def fits_a_layout(roles: Container[str]) -> bool:
    answered = "answer" in roles or "answers" in roles
    return ("question" in roles and answered) or "turns" in roles or "messages" in roles


def no_layout(keys: Iterable[str]) -> str:
    return (
        f"no layout fits the keys {listed(keys)}. Wanted are image with question and answer, with "
        "turns, or with messages. Map other names with --columns image=NAME question=NAME "
        "answer=NAME, or in a job with prepare.columns.question=NAME"
    )


def listed(keys: Iterable[str]) -> str:
    names = [repr(key[:40]) for key in keys]
    return ", ".join(names[:KEYS_SHOWN]) + ", …" * (len(names) > KEYS_SHOWN) or "(none)"


def as_text(value: Any, what: str) -> str:
    """Whatever type the program that wrote the file gave it. Empty for a gap."""
    if isinstance(value, list | dict | bytes):
        kind = {list: "a list", dict: "an object", bytes: "binary"}[type(value)]
        raise ValueError(f"the {what} is {kind}, not text")
    text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    text.encode()  # refuses half a surrogate pair, which no tokenizer takes
    return text.strip()


def as_list(value: Any) -> list[Any]:
    if value is None or value == "":
        return []
    return list(value) if isinstance(value, list) else [value]
