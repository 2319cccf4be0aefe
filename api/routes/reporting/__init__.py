"""The router's state as Prometheus metrics and as JSON views."""
