"""What the router did: each request's record, workers' problems and recorded traces."""
