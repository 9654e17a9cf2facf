"""The mathematics of HTFA: trees of groups, templates, and stand-ins for subjects."""
