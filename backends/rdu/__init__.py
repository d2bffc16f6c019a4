"""The `rdu` back end: a schedule simulated, event by event, on a Plasticine-style chip."""
