"""Errors, background tasks and machine limits, which every other folder may use."""
