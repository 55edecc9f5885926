"""Text from users and their files, made safe to show."""


def printable(text: str) -> str:
    """Spells out control characters, so that a class or file name cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
