"""``python -m guided_atss``, which also suits ``torchrun -m``."""

from .cli import main

if __name__ == "__main__":
    main()
