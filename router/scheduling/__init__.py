"""A request's life: when it runs, where, the load it adds and what its reply teaches."""
