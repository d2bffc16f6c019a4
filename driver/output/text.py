"""Text for people to read."""


class Text(str):
    """A string that a notebook or the REPL shows as its lines, rather than in quotes with `\\n` between them."""

    __slots__ = ()

    def __repr__(self) -> str:
        return self.removesuffix("\n")
