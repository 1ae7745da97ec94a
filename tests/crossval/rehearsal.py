"""A workspace in which crossval's workers find fake_nnunet instead of nnU-Net."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from nnunet_gmln import workspace

DATASET = "Dataset003_Fake"
_COMMANDS = """[console_scripts]
nnUNetv2_train = fake_nnunet:train
nnUNetv2_preprocess = fake_nnunet:preprocess
nnUNetv2_plan_and_preprocess = fake_nnunet:preprocess
"""


class Rehearsal:
    def __init__(self, root, monkeypatch):
        self.root, self.control = root, root / "control"
        self.results = root / "nnUNet_results" / DATASET
        self.preprocessed = root / "nnUNet_preprocessed" / DATASET
        self.started = []
        package = self.control / "fake-1.dist-info"
        package.mkdir(parents=True)
        (package / "METADATA").write_text("Name: fake\nVersion: 1\n")
        (package / "entry_points.txt").write_text(_COMMANDS)
        shutil.copy(Path(__file__).with_name("fake_nnunet.py"), self.control)
        (self.control / "events").touch()

        raw = self.raw = root / "nnUNet_raw" / DATASET
        (raw / "labelsTr").mkdir(parents=True)
        (raw / "dataset.json").write_text(json.dumps({"file_ending": ".nii.gz"}))
        for patient in range(5):
            for scan in range(2):
                (raw / "labelsTr" / f"BraTS-GLI-{patient:05d}-{scan:03d}.nii.gz").touch()
        variables = {
            "FAKE_CONTROL": str(self.control),
            "PYTHONPATH": os.pathsep.join([str(self.control), str(Path(__file__).parents[2])]),
        }
        for name, value in (workspace.environment_for(root) | variables).items():
            monkeypatch.setenv(name, value)

    def start(self, *options):
        command = [sys.executable, "-m", "nnunet_gmln", "crossval", DATASET, "--device", "cpu", *options]
        # A test run in the background ignores SIGINT, and would pass that on. A handler is not inherited.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        signal.signal(signal.SIGINT, previous)
        self.started.append(process)
        return process

    def run(self, *options, status=0):
        return finish(self.start(*options), status)

    def events(self, key="epoch"):
        lines = (self.control / "events").read_text().splitlines()
        return [event for event in map(json.loads, lines) if key in event]

    def epochs(self):
        """The epochs that were trained, by trainer and fold."""
        trained = {}
        for event in self.events():
            trained.setdefault((event["trainer"], event["fold"]), []).append(event["epoch"])
        return trained

    def flag(self, name):
        (self.control / name).touch()
        return self.control / name

    def close(self):
        for process in self.started:
            process.kill()
            process.communicate()


def finish(process, status=0):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == status, output
    assert "Traceback" not in output
    return output


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def read_until(process, words):
    for line in process.stdout:
        if words in line:
            return
    raise AssertionError(f"The command ended without saying {words!r}.")


def is_gone(pid):
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def slurm_answers():
    """With no configuration, Slurm's commands would ask the network for one."""
    configured = Path(os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf")).is_file()
    if not (configured and shutil.which("scontrol")):
        return False
    return "is UP" in subprocess.run(["scontrol", "ping"], capture_output=True, text=True).stdout
