"""How tokens, adapters, salts and media become block keys."""
