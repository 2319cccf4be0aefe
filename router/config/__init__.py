"""The router's settings."""
