"""Which fast paths are right and faster on this GPU: found by a trial in a child process, and kept on disk."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from ..config.settings import FAST_PATHS
from ..utils.console import logger
from ..utils.files import cache_folder, replacing
from .device import Runtime
from .machine import describe_gpu, expose_tools, missing_tools, versions

TRIAL_COMMAND = [sys.executable, "-m", "guided_atss.runtime.trial"]
GPU_BUSY = re.compile("out of memory|twice the memory|ALLOC_FAILED|busy or unavailable")
TIME_LIMIT = 240  # seconds for one child process


@dataclass(frozen=True)
class Verdict:
    gain: float | None = None  # how many times as fast a step is, if the results matched
    failure: str | None = None

    @property
    def faster(self) -> bool:
        return self.gain is not None and self.gain >= 1

    def __str__(self) -> str:
        outcome = "and is faster" if self.faster else "but is slower"
        return self.failure or f"it matches the plain path, {outcome}: a step runs at {self.gain:.1%} of its speed"


def verdicts_for(runtime: Runtime, afresh: bool = False) -> dict[str, Verdict]:
    """Processes that ask together wait for one trial."""
    expose_tools()
    path = cache_folder() / "fast-paths" / f"{_fingerprint(runtime)}.json"
    with ExitStack() as stack:
        with suppress(OSError):  # reported below, when the verdicts cannot be kept either
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        verdicts = {} if afresh else read_verdicts(path)
        if verdicts.keys() == set(FAST_PATHS):
            return verdicts
        logger.info(f"Trying the fast paths on {runtime}. The verdict is kept, so this happens once.")
        verdicts = _run_trial(runtime)
        if not any(GPU_BUSY.search(str(verdict)) for verdict in verdicts.values()):
            try:  # a GPU that is busy now may be free next time
                write_verdicts(path, verdicts)
            except OSError as error:
                logger.warning(f"The verdict is not kept ({error}). Set XDG_CACHE_HOME to a writable folder.")
        return verdicts


def read_verdicts(path: Path) -> dict[str, Verdict]:
    with suppress(OSError, ValueError, TypeError):
        return {name: Verdict(**fields) for name, fields in dict(json.loads(path.read_bytes())).items()}
    return {}


def write_verdicts(path: Path, verdicts: dict[str, Verdict]) -> None:
    with replacing(path) as file:
        file.write(json.dumps({name: asdict(verdict) for name, verdict in verdicts.items()}).encode())


def _run_trial(runtime: Runtime) -> dict[str, Verdict]:
    """A child goes on from the verdicts so far. One that ends without adding any was ended by the path in turn."""
    verdicts: dict[str, Verdict] = {}
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "verdicts.json")
        while pending := [name for name in FAST_PATHS if name not in verdicts]:
            ending = _run_child(runtime, results)
            verdicts = read_verdicts(results)
            verdicts.setdefault(pending[0], Verdict(failure=ending))
            write_verdicts(results, verdicts)
    return verdicts


def _run_child(runtime: Runtime, results: Path) -> str:
    """Returns how it ended."""
    command = [*TRIAL_COMMAND, str(runtime.device), runtime.precision, str(results)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    try:
        child = subprocess.run(command, cwd=results.parent, env=environment, capture_output=True, timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        return f"its trial did not end within {TIME_LIMIT} seconds"
    last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
    return f"its trial crashed with status {child.returncode}" + (f" ({last_words})" if last_words else "")


def _fingerprint(runtime: Runtime) -> str:
    """Of all that a verdict depends on."""
    package = Path(__file__).parents[1]
    sources = [path.read_bytes() for folder in ("ops", "runtime") for path in sorted((package / folder).glob("*.py"))]
    facts = describe_gpu(runtime.device), versions("torch", "triton"), missing_tools(), runtime.precision, sources
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
