"""Speed and memory beside other routers. `make bench` runs it all."""
