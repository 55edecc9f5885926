"""The dense stage and its parts."""
