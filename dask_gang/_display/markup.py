"""Fills in the templates, which hold all of our HTML and SVG."""

from pathlib import Path

import jinja2

# Dask's own environment does not escape, so it would let users' names turn into markup.
_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent.parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


def render(template: str, /, **values: object) -> str:
    """Render the template whose path within the package is ``template``."""
    # Jinja's own `render` keeps each escaped value as a `Markup`, which the garbage collector
    # tracks. A long table would set off a full collection, which pauses every thread.
    return "".join(map(str, _environment.get_template(template).generate(values)))
