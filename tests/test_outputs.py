"""The rule for what a command may write, and the signals that stop it."""

import os
import random
import shutil
import signal
import subprocess
import sys

import pytest

from guided_atss.utils.errors import UserError, exit_on_user_error
from guided_atss.utils.files import replacing
from guided_atss.utils.outputs import RECORD, OutputFolder
from guided_atss.utils.signals import STOP_SIGNALS, stop_when_ready


@pytest.mark.parametrize("seed", range(5))
def test_no_order_of_commands_and_edits_loses_a_file_of_the_user(tmp_path, seed):
    rng, root = random.Random(seed), tmp_path / "0"
    expected = {}  # name: (whose, content)
    for step in range(1, 80):
        name, action = rng.choice(["a.jpg", "b/a.jpg", "b/c/é\n.txt"]), rng.choice("wwwrreedc")
        users = expected.get(name, ("",))[0] == "user"
        if action == "w":
            with OutputFolder(root) as folder:
                if users:
                    with pytest.raises(UserError, match="would be replaced"):
                        folder.write_text(name, "lost")
                else:
                    folder.write_text(name, f"ours {step}")
                    expected[name] = "ours", f"ours {step}"
        elif action == "r":
            with OutputFolder(root) as folder:
                folder.remove([name])
            if not users:
                expected.pop(name, None)
        elif action == "e":
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"user {step}")
            expected[name] = "user", f"user {step}"
        elif action == "d" and expected.pop(name, None):
            (root / name).unlink()
        elif action == "c" and root.exists():
            root = shutil.copytree(root, tmp_path / str(step), copy_function=shutil.copy)
        files = [path for path in root.rglob("*") if path.is_file() and path.name != RECORD]
        assert {str(path.relative_to(root)): path.read_text() for path in files} == {
            name: content for name, (_, content) in expected.items()
        }


def test_a_folder_and_a_file_have_one_writer_at_a_time(tmp_path):
    with OutputFolder(tmp_path / "a/b") as folder, folder, pytest.raises(UserError, match="in use"):
        OutputFolder(tmp_path / "a/b").__enter__()
    assert not list(tmp_path.iterdir())
    with replacing(tmp_path / "f") as file:
        file.write(b"first")
        with pytest.raises(UserError, match="in use"), replacing(tmp_path / "f"):
            pass
    assert (tmp_path / "f").read_bytes() == b"first"


def test_a_failed_write_keeps_the_earlier_file_and_a_cut_record_still_counts(tmp_path):
    with OutputFolder(tmp_path) as folder:
        folder.write_text("a", "first")
        with pytest.raises(KeyboardInterrupt), folder.open("a") as file:
            file.write(b"half")
            raise KeyboardInterrupt
    assert {path.name for path in tmp_path.iterdir()} == {"a", RECORD} and (tmp_path / "a").read_text() == "first"
    with (tmp_path / RECORD).open("a") as record:
        record.write('\n["b", "12')
    with OutputFolder(tmp_path) as folder:
        folder.write_text("c", "")
    with OutputFolder(tmp_path) as folder:
        assert folder.owns("a") and folder.owns("c")


def test_links_are_never_ours_and_unrecorded_files_only_if_recognised(tmp_path):
    for name in "old", "photo":
        (tmp_path / name).write_text(name)
    (tmp_path / "link").symlink_to("old")
    with OutputFolder(tmp_path, recognise=lambda path: path.read_text() == "old") as folder:
        assert [name for name in ("old", "photo", "link") if folder.owns(name)] == ["old"]


def test_a_folders_record_does_not_reach_outside_it(tmp_path):
    (run := tmp_path / "run").mkdir()
    (photo := tmp_path / "photo").write_text("mine")
    (run / "link").symlink_to(tmp_path)
    (run / RECORD).write_text("\n".join(f'["{name}", "*"]' for name in ("../photo", photo, "link/photo")))
    with OutputFolder(run) as folder:
        folder.remove(folder.names())
    (run / RECORD).symlink_to(photo)
    with pytest.raises(OSError, match="symbolic links"), OutputFolder(run) as folder:
        folder.write_text("a", "")
    assert photo.read_text() == "mine"


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_a_signal_stops_at_once_or_when_the_work_is_saved(number):
    done = []
    with pytest.raises(SystemExit) as stop, exit_on_user_error():
        signal.raise_signal(number)
        done.append("too much")
    with pytest.raises(KeyboardInterrupt), stop_when_ready() as request:
        assert not request
        signal.raise_signal(number)
        done.append(bool(request))
    assert done == [True] and stop.value.code == 130


def test_work_goes_on_when_nobody_reads_the_messages():
    code = "from guided_atss.utils.console import *; show_messages(); logger.info('a'); logger.info('b'); print('done')"
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=writer, text=True)
    os.close(writer)
    assert (result.returncode, result.stdout) == (0, "done\n")
