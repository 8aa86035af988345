"""Triton device functions."""
