"""HTTP plumbing: connections, keys, and how a route is declared and served."""
