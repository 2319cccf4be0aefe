"""What each worker would cost, and the load behind those costs."""
