"""Fills the templates, and makes pictures fit to stand in them."""

from __future__ import annotations

import re
from collections.abc import Callable

import jinja2
from markupsafe import Markup

from ...ir.errors import Error
from ..output.terminal import printable
from ..pictures.picture import Picture, render

_PAGE_POINTS = 1100  # of a picture that can still be read when it is shrunk to fit


def _visible(value: object) -> object:
    """A control character could hide text, or turn it round."""
    return printable(value, keep="\n\t") if isinstance(value, str) and not isinstance(value, Markup) else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    finalize=_visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _is_wider_than_page(picture: str) -> bool:
    width = re.match(r'<svg width="(\d+)pt"', picture)
    return width is not None and int(width[1]) > _PAGE_POINTS


_TEMPLATES.tests["wider_than_page"] = _is_wider_than_page


def fill(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{template}.html").render(values)


def inline(svg: str) -> Markup:
    """An SVG file as an element. It loses its prologue, and the ids of its groups, which another would repeat."""
    return Markup(re.sub(r'<g id="[^"]*"|<title>[^<]*</title>', _without_name, svg[svg.index("<svg") :]))


def _without_name(found: re.Match[str]) -> str:
    return "<g" if found[0].startswith("<g") else ""


def drawn(draw: Callable[[], Picture]) -> Markup:
    """The picture, or why there is none: the rest of a page is still worth having."""
    try:
        return inline(render(draw(), "svg").decode())
    except Error as cause:
        reason = printable(cause.message + (f" ({cause.repair})" if cause.repair else ""))
        return Markup('<p class="note">No picture: {}.</p>').format(reason)
