"""One request from its parsed body to its release: its states, attempts and reply."""
