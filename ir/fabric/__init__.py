"""A spatial chip as data, and how many of its units a nest takes. `join` and the emulator both count with this."""
