"""Builds the application, and runs it on a socket."""
