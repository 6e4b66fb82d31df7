"""Takes values out of a Redfish reply. The rest stays unparsed, since BMCs put all sorts of things there."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct, field

from cba_controller.model import Refused

_T = TypeVar("_T")


class Link(Struct):
    """A reference to a Redfish resource."""

    path: str = field(name="@odata.id")


class RedfishReply(NamedTuple):
    """The JSON that a BMC sent. Its methods raise Refused for a value of another kind than expected."""

    who: str
    body: bytes

    def find(self, kind: type[_T], *keys: str) -> _T | None:
        """Returns the value that the keys lead to, or None if there is none."""
        return self.need(kind | None, *keys)  # type: ignore[arg-type]

    def need(self, kind: type[_T], *keys: str) -> _T:
        """Returns the value that the keys lead to, which must be there."""
        value: bytes | Raw = self.body
        try:
            for key in keys:
                value = (msgspec.json.decode(value, type=dict[str, Raw] | None) or {}).get(key, b"null")
            return msgspec.json.decode(value, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            cause = ": ".join([*keys, str(error)])
            raise Refused(
                f"{self.who} does not answer as Redfish does ({cause}): check its address"
            ) from None


Reader = Callable[[str], Awaitable[RedfishReply]]
"""Reads the resource at a path of one BMC, or raises PowerError."""
