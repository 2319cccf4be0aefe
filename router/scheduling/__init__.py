"""When and where a request runs, and the load that it adds."""
