"""Rendering of the HTML pages, which extend base.html."""

from typing import Any

import jinja2

from cl_prompts.utils.console import escape_unprintable


def render_page(template_path: str, *, title: str, **variables: Any) -> bytes:
    """Render the template at `template_path`, relative to this package, with autoescaping."""
    jinja = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    jinja.filters["printable"] = escape_unprintable
    return jinja.get_template(template_path).render(title=title, **variables).encode()
