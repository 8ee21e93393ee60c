"""What the response store needs of a database: records of named fields, which expire."""

from collections.abc import Mapping, Sequence
from typing import Protocol

OWNER = "owner"  # the field that a conditional write compares. A record is open while this is not empty
TIMEOUT_S = 3.0  # of one call to a database outside this process
Fields = dict[str, bytes]


class DatabaseError(Exception):
    """A write that raised this may or may not have happened."""


class Database(Protocol):
    """A key-value store of expiring records, each with named fields.

    Each call is atomic for each record. A record is found only under the tenant that wrote it.
    """

    async def open(self) -> None:
        """Raises StartupError if the settings are wrong, and DatabaseError if it may work later."""

    async def read(
        self, tenant: str, keys: Sequence[str], names: Sequence[str], *, renew: bool = False
    ) -> list[Fields]:
        """Those of the fields that each record has. `renew` puts the records' expiry off."""

    async def write(self, tenant: str, key: str, fields: Mapping[str, bytes], if_owner: bytes | None) -> bool:
        """Sets fields and renews the record. Without `if_owner` it makes one if need be.

        False if the record has gone or has another owner, or if there is no room for it.
        """

    async def delete(self, tenant: str, key: str) -> bool: ...

    async def close(self) -> None: ...
