"""Each rank's backlog, each worker's speed and each model's traffic."""
