import os
from pathlib import Path

import pytest

from kame_agent.files.plan import plan_jobs, prepare_folders
from kame_engine.errors import KameError


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for name in ("a.wav", "b.mp3", "in/a.wav", "hints.json"):
        Path(name).write_text(name)
    os.symlink("a.wav", "soft.wav")
    os.link("a.wav", "hard.wav")


def plan(recordings, output=None, transcript=None):
    jobs = plan_jobs([Path(name) for name in recordings.split()], output, transcript, Path("hints.json"))
    prepare_folders(jobs)
    return [path.as_posix() for job in jobs for path in (job.output, job.transcript) if path]


def test_one_recording_goes_to_files_unless_a_folder_is_named():
    assert plan("b.mp3", "new/deep/x.wav", "x.json") == ["new/deep/x.wav", "x.json"]
    assert plan("b.mp3", "in", "other/") == ["in/b.wav", "other/b.json"]
    assert os.listdir("new/deep") == []


def test_several_recordings_go_to_folders_which_may_be_one():
    assert plan("a.wav b.mp3", "out", "out") == ["out/a.wav", "out/a.json", "out/b.wav", "out/b.json"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("a.wav", "a.wav"), "is an input"),
        (("a.wav", "in/../a.wav"), "is an input"),
        (("a.wav", "new/../a.wav"), "is an input"),
        (("a.wav", "soft.wav"), "is an input"),
        (("a.wav", "hard.wav"), "is an input"),
        (("a.wav", None, "hints.json"), "is an input"),
        (("a.wav b.mp3", "."), "is an input"),
        (("a.wav in/a.wav", "out"), "would be both"),
        (("a.wav a.wav", None, "out"), "would be both"),
        (("a.wav A.mp3", "out"), "would be both"),
        (("a.wav", "same", "same"), "would be both"),
        (("a.wav b.mp3", "out.wav"), "Give a folder"),
        (("a.wav", "out.mp3"), r"ends in \.wav"),
        (("a.wav", "b.mp3/out.wav"), "not a folder"),
        (("a.wav", "x" * 300), "Can't write"),
    ],
)
def test_what_would_lose_data_or_fail_later_is_refused(arguments, reason):
    with pytest.raises(KameError, match=reason):
        plan(*arguments)


def test_a_pipe_is_not_replaced_by_a_file():
    os.mkfifo("pipe")
    with pytest.raises(KameError, match="a device"):
        plan("a.wav", "pipe")
