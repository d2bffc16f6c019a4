"""The steps of `shard`: choosing what is cut, writing one device's program, and merging its reductions."""
