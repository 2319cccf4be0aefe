"""Workers and models, with their health and load."""
