"""What /v1/responses has answered lately, in memory, for the requests that refer to it."""

from collections import OrderedDict
from threading import Lock
from typing import Any, Generic, TypeVar

from fucina.llm.server.errors import ApiError, to_json
from fucina.llm.server.jobs import new_id
from fucina.llm.text.dialect import Message

MAX_RESPONSES = 256
MAX_ITEMS = 8192
MAX_BYTES = 32 * 2**20
"""For each of the two."""

T = TypeVar("T")


class Kept:
    """Threads may share it."""

    def __init__(self, mark: str = "") -> None:
        self._mark = mark
        self._conversations: _Recent[list[Message]] = _Recent(MAX_RESPONSES)
        self._items: _Recent[dict[str, Any]] = _Recent(MAX_ITEMS)

    def new_id(self, prefix: str) -> str:
        return new_id(prefix) + self._mark

    def add(self, response: dict[str, Any], conversation: list[Message]) -> None:
        self._conversations.add(response["id"], conversation)
        for item in response["output"]:
            self._items.add(item["id"], item)

    def conversation(self, response_id: str) -> list[Message]:
        if (messages := self._conversations.find(response_id)) is None:
            message = "That response is not kept, or no longer. Send the conversation as input."
            raise ApiError(400, message, "previous_response_not_found", "previous_response_id")
        return [dict(message) for message in messages]

    def item(self, item_id: str, where: str) -> dict[str, Any]:
        if (item := self._items.find(item_id)) is None:
            message = f"{where}: That item is not kept, or no longer. Send the item itself."
            raise ApiError(404, message, "item_not_found", where)
        return item


class _Recent(Generic[T]):
    """Holds the JSON values that were last added or found."""

    def __init__(self, most: int) -> None:
        self._entries: OrderedDict[str, tuple[T, int]] = OrderedDict()
        self._most, self._bytes, self._lock = most, 0, Lock()

    def add(self, key: str, value: T) -> None:
        size = len(to_json(value))
        with self._lock:
            self._entries[key] = value, size
            self._bytes += size
            while len(self._entries) > self._most or self._bytes > MAX_BYTES:
                self._bytes -= self._entries.popitem(last=False)[1][1]

    def find(self, key: str) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]
