"""Importing MMDetection's checkpoints."""
