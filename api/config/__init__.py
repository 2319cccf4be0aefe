"""The settings of the HTTP service, and its logs."""
