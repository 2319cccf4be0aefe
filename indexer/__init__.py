"""What each worker holds. Knows nothing of HTTP serving, load or policy."""
