"""Who sends each request, and what they may have."""
