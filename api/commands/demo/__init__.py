"""The real router in front of simulated engines."""
