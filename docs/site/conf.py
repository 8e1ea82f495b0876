"""Builds the README and the docs as a site. From the repository's root:

    sphinx-build --fail-on-warning --conf-dir docs/site . build/site

The root is the source folder, so that a relative link works both here and as plain Markdown.
"""

import re

import xattn

project = "xattn"
release = xattn.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/*.md"]
exclude_patterns = [".*", "build", "src", "tests"]  # only to save walking them
myst_heading_anchors = 4

# With type hints, autodoc would show the overloads and their `**options`. Without, it shows
# `__signature__`, where every keyword is spelt out.
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True}
default_role = "py:obj"
napoleon_use_ivar = True
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"xattn {release}"
html_show_copyright = False
html_copy_source = False
html_extra_path = ["index.html"]
html_static_path = ["style.css"]
html_css_files = ["style.css"]


def add_sidebar(app, name, source):
    """The README's table of pages is the sidebar. A page that it leaves out fails the build."""
    if name != root_doc:
        return
    _, table = source[0].split("\n## Docs\n")
    rows = [line for line in table.splitlines() if line.startswith("|")]
    links = re.findall(r"\[([^]]+)\]\(([\w/-]+)\.md\)", "\n".join(rows))
    pages = [f"{title.replace('`', '')} <{path}>" for title, path in links]
    source[0] += "\n".join(["\n```{toctree}", ":hidden:", *pages, "```\n"])


def setup(app):
    app.connect("source-read", add_sidebar)
