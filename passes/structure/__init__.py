"""Rewrites that find the structure in a plain formula: sorted order, chunks of a recurrence, experts, empty tiles.

None is a pass of its own. `fuse` runs those that give it new patterns to gather, and `tile` the others.
"""
