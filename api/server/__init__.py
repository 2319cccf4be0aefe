"""What every front end stands on: the HTTP server, keys and settings."""
