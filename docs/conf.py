"""Sphinx settings. The API pages document the installed packages."""

from importlib.metadata import version as installed_version

project = "neurobasis"
copyright = "2027, the neurobasis developers"
release = installed_version("neurobasis-core")

extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
exclude_patterns = ["_build"]
default_role = "py:obj"

myst_enable_extensions = ["colon_fence", "deflist", "dollarmath"]
myst_heading_anchors = 3

autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints = "none"
numpydoc_show_class_members = False

html_theme = "furo"
html_title = "neurobasis"


def skip_borrowed(app, what, name, member, skip, options):
    """Leave out the methods that estimators get from scikit-learn, whose manual has them."""
    return True if (getattr(member, "__module__", None) or "").startswith("sklearn") else None


def setup(app):
    app.connect("autodoc-skip-member", skip_borrowed)
