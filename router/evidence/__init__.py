"""What the router did, and whether the engines agreed."""
