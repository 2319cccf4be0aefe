"""Which workers exist, and the tasks that watch each of them."""
