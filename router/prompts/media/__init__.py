"""Finds the tokens of a chat with images, without having a worker process any image twice."""
