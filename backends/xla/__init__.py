"""The `xla` back end: a schedule as one jitted JAX function."""
