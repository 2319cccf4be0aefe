"""Where a request goes. Knows nothing of FastAPI."""
