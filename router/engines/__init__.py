"""All that differs by engine: how each is probed, renders a prompt and words its replies."""
