"""The router's half that faces the workers: sessions, placement and recovery."""

from kvrelay_router.fleet.fleet import Fleet
from kvrelay_router.fleet.registry import Limits

__all__ = ["Fleet", "Limits"]
