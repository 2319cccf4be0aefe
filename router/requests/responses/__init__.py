"""Stored Responses API replies, and the worker that holds each."""
