"""The HTTP routes, but for the proxy."""
