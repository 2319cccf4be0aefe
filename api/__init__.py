"""What people and programs touch: the HTTP service and the command line."""
