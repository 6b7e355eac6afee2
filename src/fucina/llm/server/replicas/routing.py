"""Which replica gets a request. Nothing here touches a socket."""

import hashlib
import re
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from fucina.errors import FucinaError
from fucina.llm.runtime.sessions.files import checked_name
from fucina.llm.server import bodies
from fucina.llm.server.conversation import text_of
from fucina.llm.server.errors import to_json
from fucina.llm.server.routes.messages import without_billing

SLACK = 4
"""How many more open requests than the idlest a replica may have, and still draw its prefixes."""
BLOCK = 256  # characters
MAX_BLOCKS = 1024
MAX_PREFIXES = 2**17
MAX_SESSIONS = 2**14

_SESSION_PATH = re.compile(r"/v1/sessions(?:/([^/]+)(?:/.*)?)?")
_MARKED_ID = re.compile(r"[a-z]+_[0-9a-f]{24}r([0-9]{1,6})")


def mark_of(replica: int) -> str:
    """Return how the ids of that replica's responses and items end."""
    return f"r{replica}"


@dataclass(frozen=True)
class Affinity:
    """What ties a request to earlier ones."""

    keeper: int | None = None
    """The replica that keeps a response or item which it refers to."""
    session: str | None = None
    prefixes: tuple[bytes, ...] = ()
    """Digests of ever longer beginnings of its prompt."""


def affinity_of(path: str, content: bytes) -> Affinity:
    """A request that cannot be read has none. Whichever replica gets it says what is wrong."""
    with suppress(FucinaError):
        session = _SESSION_PATH.fullmatch(path)
        if session and session[1]:
            return Affinity(session=checked_name(session[1]))
        fields = bodies.parse(content, bodies.Body).model_extra or {}
        if session:
            return Affinity(session=checked_name(fields.get("name")))
        if not path.endswith("/count_tokens"):
            return Affinity(_keeper(fields), None, tuple(islice(_prefixes(fields), MAX_BLOCKS)))
    return Affinity()


class Router:
    def __init__(self) -> None:
        self._sessions: OrderedDict[str, int] = OrderedDict()
        self._prefixes: OrderedDict[bytes, frozenset[int]] = OrderedDict()
        self._newcomers: Counter[int] = Counter()

    def choose(self, affinity: Affinity, loads: Mapping[int, int]) -> int:
        """`loads` has the open requests of each replica that is ready."""
        if affinity.keeper is not None and affinity.keeper in loads:
            return affinity.keeper
        if affinity.session is not None:
            home = self._sessions.pop(affinity.session, -1)
            if home not in loads:
                home = self._idlest(loads)
            self._sessions[affinity.session] = home
            _trim(self._sessions, MAX_SESSIONS)
            return home
        if not affinity.prefixes:
            return min(loads, key=loads.__getitem__)
        chosen = self._by_prefix(affinity.prefixes, loads)
        for prefix in affinity.prefixes:
            self._prefixes[prefix] = self._prefixes.pop(prefix, frozenset()) | {chosen}
        _trim(self._prefixes, MAX_PREFIXES)
        return chosen

    def _by_prefix(self, prefixes: tuple[bytes, ...], loads: Mapping[int, int]) -> int:
        most = min(loads.values()) + SLACK
        willing = {replica for replica, load in loads.items() if load <= most}
        for prefix in reversed(prefixes):
            if holders := willing.intersection(self._prefixes.get(prefix, ())):
                return min(holders, key=loads.__getitem__)
        return self._idlest(loads)

    def _idlest(self, loads: Mapping[int, int]) -> int:
        """Equals take turns, or a quiet server would gather every conversation on one."""
        chosen = min(loads, key=lambda replica: (loads[replica], self._newcomers[replica]))
        self._newcomers[chosen] += 1
        return chosen


def _trim(recent: OrderedDict[Any, Any], most: int) -> None:
    while len(recent) > most:
        recent.popitem(last=False)


def _keeper(fields: Mapping[str, Any]) -> int | None:
    items = (item for item in _listed(fields.get("input")) if isinstance(item, dict))
    references = (item.get("id") for item in items if item.get("type") == "item_reference")
    for name in (fields.get("previous_response_id"), *references):
        if isinstance(name, str) and (marked := _MARKED_ID.fullmatch(name)):
            return int(marked[1])
    return None


def _prefixes(fields: Mapping[str, Any]) -> Iterator[bytes]:
    """A digest ends each message too, so that a conversation's next turn finds its last."""
    digest = hashlib.blake2b(to_json(fields.get("model")).encode(), digest_size=12)
    for part in _parts(fields):
        for start in range(0, len(part), BLOCK):
            digest.update(part[start : start + BLOCK].encode())
            yield digest.digest()


def _parts(fields: Mapping[str, Any]) -> Iterator[str]:
    if tools := fields.get("tools"):
        yield to_json(tools)
    for name in ("system", "instructions"):
        yield without_billing(_text(fields.get(name) or ""))
    if prompt := fields.get("prompt"):
        yield _text(prompt)
    for message in _listed(fields.get("messages") or fields.get("input")):
        yield _text(message.get("content", message) if isinstance(message, dict) else message)


def _text(content: object) -> str:
    """Text is taken bare, since clients move their marks for caching from turn to turn."""
    try:
        return text_of(content, "")
    except FucinaError:
        return to_json(content)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
