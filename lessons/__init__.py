"""Numbered lessons and their scorer: `python -m headrace.lessons`. Each folder here is one lesson."""
