"""Scores, and the pictures that explain them."""
