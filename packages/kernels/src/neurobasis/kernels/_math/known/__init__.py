"""Responses to known events or to a known drive.

There are three entries: `fit.fit_known` for one response, `maps.fit_maps` for one in each of very
many channels, and `free_form.fit_free_form` for responses of any shape. They share `samples`,
`drift` and `noise`.
"""
