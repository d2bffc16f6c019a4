"""Reductions and scans of a tile, whose elements lie in many threads."""
