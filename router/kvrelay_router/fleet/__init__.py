"""The router's half that faces the workers: sessions, placement and recovery."""

from kvrelay_router.fleet.fleet import Fleet
from kvrelay_router.fleet.registry import FleetLimits

__all__ = ["Fleet", "FleetLimits"]
