"""``guided-atss proposals``."""

from pathlib import Path

from ..checkpoint.file import Checkpoint
from ..config.settings import DataSettings
from ..data.proposals import is_proposal_file, proposal_file, write_proposals
from ..engine.training_data import checked, open_dataset
from ..inference.runner import load_runner
from ..utils.console import logger
from ..utils.outputs import OutputFolder


def save_proposals(
    checkpoint: Checkpoint, data: DataSettings, folder: Path, device: str, precision: str, fast_paths: str = "auto"
) -> None:
    """Write the first stage's proposals for ``data.val_split``, or for every split."""
    detector = load_runner(checkpoint.first_stage(), device, precision, fast_paths=fast_paths)
    dataset = open_dataset(data)
    names = [dataset.split_name(data.val_split)] if data.val_split else list(dataset.splits)
    with OutputFolder(folder.expanduser(), recognise=is_proposal_file) as output:
        output.check(proposal_file(folder, name).name for name in names)
        for name, records in checked(dataset, names, data).splits.items():
            path = proposal_file(folder, name)
            with output.open(path.name) as file:
                write_proposals(file, ((record, found["proposals"]) for record, found in detector.outputs(records)))
            logger.info(f"Wrote proposals for {len(records)} images to {path}")
