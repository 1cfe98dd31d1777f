"""Where the driver and the first worker leave word for each other."""

import json
import uuid
from typing import Any

# Ray's own table of keys. A queue would be an actor, and so one more process to start.
from ray.experimental import internal_kv as table


class Board:
    def __init__(self) -> None:
        name = f"seesay-{uuid.uuid4().hex}"
        self._news, self._stop = f"{name}/news", f"{name}/stop"

    def post(self, news: dict[str, Any]) -> None:
        table._internal_kv_put(self._news, json.dumps(news))

    def news(self) -> dict[str, Any]:
        """Empty until the workers are ready for their first step."""
        return json.loads(table._internal_kv_get(self._news) or "{}")

    def ask_to_stop(self) -> None:
        table._internal_kv_put(self._stop, "stop")

    def asked_to_stop(self) -> bool:
        return table._internal_kv_exists(self._stop)

    def clear(self) -> None:
        for key in (self._news, self._stop):
            table._internal_kv_del(key)
