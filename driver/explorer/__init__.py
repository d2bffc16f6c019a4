"""The explorer, `show --html`: one page on which a line of source lights up all that it became, and the other way."""

from __future__ import annotations

import base64
import hashlib
from importlib import resources

from markupsafe import Markup

from ...backends import get_backend
from .. import pages
from ..compilation import Compilation
from ..loading import Loaded
from ..pages.markup import fill
from .listings import Item
from .panes import Panes, gather


def explorer_page(loaded: Loaded, compilation: Compilation) -> str:
    """The user's words are only ever the text of an element: all that the script is given is numbers."""
    panes = gather(loaded, compilation)
    numbers, target = _numbers(panes), get_backend(compilation.backend).target(compilation.options)
    links = [[[numbers[each] for each in items] for items in (item.origins, item.relatives)] for item in numbers]
    style, script = (resources.files(pages).joinpath(f"explorer.{each}").read_text("utf-8") for each in ("css", "js"))
    return fill(
        "explorer",
        program=compilation.last,
        backend=compilation.backend,
        machine=target and (target.chip or target).name,
        panes=panes,
        numbers=numbers,
        links=links,
        style=Markup(style),
        script=Markup(script),
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "base-uri 'none'; form-action 'none'",
    )


def _numbers(panes: Panes) -> dict[Item, int]:
    """An item comes after all that it came from, so the script follows the links either way in one sweep."""
    listings = (*panes.sources, *panes.graphs, *panes.schedules, *panes.code)
    items = [row.item for listing in listings for row in listing.rows if row.item]
    return {item: number for number, item in enumerate(dict.fromkeys([*items, *(c.item for c in panes.decisions)]))}


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
