"""Wires the router's parts together, starts and stops them, and runs periodic work."""
