"""`kvrouter simulate`: the command, its table and its report."""
