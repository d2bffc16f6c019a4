"""Keeps names and paths from the user from being taken for commands by a terminal."""

from __future__ import annotations


def printable(text: str, keep: str = "") -> str:
    """`text`, with each control character that is not in `keep` spelt out as in a Python string."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)
