"""From a request to its tokens, adapter, salt and media."""
