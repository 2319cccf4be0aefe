"""What each worker would cost for a request. Nothing here changes load."""
