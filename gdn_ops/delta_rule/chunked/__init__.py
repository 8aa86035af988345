"""The delta rule in chunks of tokens, as matrix products."""
