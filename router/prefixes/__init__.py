"""Named prefixes, kept warm on some workers (experimental)."""
