"""What the router did: decision history, workers' problems and recorded traces."""
