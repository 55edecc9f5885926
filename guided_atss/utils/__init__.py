"""Messages, errors and files: what every other package may import."""
