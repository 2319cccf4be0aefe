"""How each engine turns a request body into the text that it tokenizes."""
