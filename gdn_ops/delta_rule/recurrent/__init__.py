"""The delta rule token by token."""
