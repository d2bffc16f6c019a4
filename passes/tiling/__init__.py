"""The steps of the `tile` pass."""
