"""The one exception for mistakes that a user can fix."""

import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

from .signals import stop_at_once


class UserError(Exception):
    """Names the file or key at fault, and the fix. The commands print it without a traceback."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the choice nearest to ``word``; empty if none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Of a library's message, which may go on for pages."""
    return str(error).strip().partition("\n")[0][:300]


@contextmanager
def as_user_error(what: str) -> Iterator[None]:
    """Around the first use of a user's settings, where an ill-typed value can raise nearly anything."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        fault = f"{type(error).__name__} in {Path(place.filename).name}:{place.lineno}: {str(error)!r:.300}"
        raise UserError(f"{what} ({fault}). Check the config and its overrides.") from error


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Around a command: one message and a failing exit status, for whatever is not a fault of ours."""
    try:
        with stop_at_once():
            yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # whoever read the output has seen enough
        sys.exit(141)
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
