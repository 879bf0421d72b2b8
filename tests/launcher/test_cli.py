import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from paceline.cli import main
from paceline.errors import UsageError
from paceline.launcher import machine
from paceline.launcher.folder import RunFolder
from paceline.worker.job import Job

JOB = Job(program="train.py", arguments=[], workers=1, seed=0)


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "paceline", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "paceline.cli" in imported
    assert not imported & {"torch", "numpy"}
    assert "demo" in result.stdout


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("", "required: COMMAND"),
        ("run", "name a script"),
        ("run missing.py", "there is no script missing.py"),
        ("run python train.py", "Leave out the interpreter"),
        ("run -n 0 train.py", "-n 0 leaves no worker"),
        ("run -n two train.py", "'two' is not a whole number"),
        ("run --seed -1 train.py", "'-1' is not a whole number"),
        ("run --timeout nan train.py", "which is not a time"),
        ("run --worker 2 train.py", "unrecognized arguments: --worker"),
        ("run --strategy asinc train.py", "Did you mean 'async'?"),
        ("run --strategy smooth-switch:stp=5 train.py", "Did you mean 'step'?"),
        ("demo --strategy sync:split=maybe", "must be true or false"),
        ("run --out train.py train.py", "is a file"),
        ("run --out train.py/a train.py", "cannot be written"),
    ],
)
def test_a_bad_command_is_explained(command, complaint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(command.split()))
    assert stop.value.code == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("name", ["settings.json", "model.safetensors", "logs/worker-0.log"])
def test_any_part_of_a_run_protects_its_folder(tmp_path, name):
    (tmp_path / "logs").mkdir()
    (tmp_path / name).write_text("precious")
    with pytest.raises(UsageError, match="never overwrites"):
        RunFolder(tmp_path, JOB)
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["precious"]


def test_a_launch_that_never_trained_removes_only_its_own_files(tmp_path):
    (tmp_path / "notes.txt").touch()
    folder = RunFolder(tmp_path, JOB)
    folder.log_for("worker 0")
    folder.close(trained=False)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "20", "cpu/cpu.cfs_period_us": "10"}, 2),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, 16),
    ],
)
def test_a_quota_limits_the_cores(monkeypatch, tmp_path, line, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.cores(tmp_path) == cores


def test_cores_are_shared_unless_the_user_has_chosen(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(machine, "cores", lambda: 8)
    assert [machine.thread_environment(n)["OMP_NUM_THREADS"] for n in (1, 3, 9)] == ["8", "2", "1"]
    monkeypatch.setenv("MKL_NUM_THREADS", "4")
    assert machine.thread_environment(2) == {}


@pytest.mark.parametrize(("visible", "gpus"), [("", []), ("-1", []), ("2, 0", ["2", "0"])])
def test_only_visible_gpus_are_handed_out(monkeypatch, visible, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.gpus() == gpus


@pytest.mark.parametrize(
    ("build", "variables", "driver", "variable", "gpus"),
    [
        ("+rocm7.1", {"HIP_VISIBLE_DEVICES": "1,3"}, False, "HIP_VISIBLE_DEVICES", ["1", "3"]),
        ("+rocm7.1", {"CUDA_VISIBLE_DEVICES": "2"}, False, "HIP_VISIBLE_DEVICES", ["2"]),
        ("+rocm7.1", {}, False, "HIP_VISIBLE_DEVICES", ["0", "1", "2"]),
        ("+xpu", {}, False, "ZE_AFFINITY_MASK", ["0", "1", "2"]),
        ("+cu130", {}, True, "CUDA_VISIBLE_DEVICES", ["0", "1", "2"]),
        ("", {}, False, "CUDA_VISIBLE_DEVICES", []),
    ],
)
def test_torch_is_asked_for_gpus_that_nvidia_smi_cannot_list(
    monkeypatch, tmp_path, build, variables, driver, variable, gpus
):
    (tmp_path / "torch.py").write_text("class accelerator:\n    device_count = lambda: 3\n")
    monkeypatch.setattr(os, "environ", {"PYTHONPATH": str(tmp_path)} | variables)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine.importlib.metadata, "version", lambda name: f"2.13.0{build}")
    monkeypatch.setattr(machine, "gpu_variable", machine.gpu_variable.__wrapped__)
    monkeypatch.setattr(machine, "_NVIDIA_DRIVER", tmp_path / ("torch.py" if driver else "none"))
    assert (machine.gpu_variable(), machine.gpus()) == (variable, gpus)


def test_a_resume_drops_a_torn_last_line_and_goes_on_from_the_one_before(tmp_path):
    folder = RunFolder(tmp_path, JOB)
    folder.record([{"event": "pass", "time": 7.0}])
    folder.close(trained=True)
    log = tmp_path / "events.jsonl"
    whole = log.read_text()
    log.write_text(whole + '{"event":"resumed","time":9')

    folder = RunFolder(tmp_path, replace(JOB, resume=True))
    assert log.read_text() == whole and folder.same_script and not folder.ending
    folder.resume(3)
    folder.close(trained=True)
    assert log.read_text().removeprefix(whole).startswith('{"event":"resumed","time":7.0,"steps":3')
