"""Reads Mooncake's, AIPerf's and Bailian's traces into one form: whole prompts, milliseconds."""
