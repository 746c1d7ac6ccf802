"""The JSON API, with one module per group of routes.

Route and model docstrings become the OpenAPI descriptions. A route's `name` determines its operation id,
which clients depend on, so it must not change.
"""
