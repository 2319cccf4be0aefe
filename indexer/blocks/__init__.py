"""The blocks that each rank holds, and the rules for what counts as a hit."""
