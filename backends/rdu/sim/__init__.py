"""The simulation of a mapped kernel, event by event."""
