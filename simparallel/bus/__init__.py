"""The only way for bytes to cross ranks."""

from simparallel.bus.bus import Bus, Cause, Collective, Event, Shards
from simparallel.bus.simulated import SimulatedBus

__all__ = ["Bus", "Cause", "Collective", "Event", "Shards", "SimulatedBus"]
