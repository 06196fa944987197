import gzip
import json
import os
import subprocess
import tarfile
import time
from pathlib import Path

import pytest

from slurm_gpuhealth.collectors.saved import parse_snapshot
from slurm_gpuhealth.export import bundle_archive, vendor_tools
from slurm_gpuhealth.export.bundle import keep_bundle
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.finding import CheckReport, Finding, HealthReport
from slurm_gpuhealth.model.snapshot import Driver, Gpu, Process, Snapshot
from slurm_gpuhealth.state.files import RESETTING
from tests.support.local_node import context_of, save_drain_record, script
from tests.support.machine import BIN

REMAP = Finding("remap-pending", "fail", 2, "a row waits", "reset the GPU", "reset")
NO_GPUS = HealthReport(Snapshot(), CheckReport())


def unpack(path):
    with tarfile.open(path) as tar:
        assert all(member.isfile() for member in tar)
        return {member.name.partition("/")[2]: tar.extractfile(member).read() for member in tar}


def bundle(machine, *options):
    output = machine.root / "case.tar.gz"
    result = machine.cli("bundle", "--output", output, *options)
    assert result.returncode == 0, result.stderr
    return unpack(output)


def missing(files):
    return json.loads(files["manifest.json"])["missing"]


def health_of(machine):
    return HealthReport(parse_snapshot(machine.cli("snapshot").stdout, "-"), CheckReport((REMAP,)))


@pytest.fixture
def tools(machine):
    processes = "    Processes\n        Process ID : 7\n            Name     : python hush-smi.py"
    script(machine.root / "nvidia_smi", f"echo '    Product Name : H100\n{processes}'")
    script(machine.root / "bug_report", 'echo "report $3" | gzip > "$2.gz"')


def test_it_holds_what_a_vendor_asks_for(machine, tools):
    machine.nvml("2.remap_failed=1")
    machine.xid(64, 2, "pid=7, name=python, row remapping failed")
    machine.kernel_says("usb 1-1: new device")
    machine.write("dcgm/level3.json", '{"a": 1}', under=machine.state)
    long_ago = time.time() - 90 * 86400
    context_of(machine).record(
        Event(long_ago, "fault", "xid-48", "double-bit error", gpu=2, gpu_uuid=machine.uuid(2)),
        Event(long_ago + 60, "action", "reset", "GPU2 reset", gpu=2),
    )
    files = bundle(machine)
    assert list(files)[:2] == ["summary.txt", "manifest.json"]
    page = files["summary.txt"].decode()
    for fact in ("remap-failed GPU2", "Serial: 16500n12", f"UUID: {machine.uuid(2)}", "570.124.06"):
        assert fact in page
    assert "GPU2 reset" in page.partition("What was tried")[2].partition("Faults on record")[0]
    assert "xid-48" in page.partition("Faults on record")[2]
    manifest = json.loads(files["manifest.json"])
    assert (manifest["version"], manifest["files"], manifest["missing"]) == (1, list(files)[2:], {})
    sample = Path(__file__).parents[1] / "formats/0.2.0/bundle/manifest.json"
    assert manifest.keys() >= json.loads(sample.read_text()).keys()
    assert b"row remapping failed" in files["kernel.log"]
    assert b"usb" not in files["kernel.log"]
    assert b"Product Name : H100" in files["nvidia-smi.txt"]
    assert files["dcgm/level3.json"] == b'{"a": 1}\n'
    assert gzip.decompress(files["nvidia-bug-report.log.gz"]) == b"report \n"
    assert (machine.root / "case.tar.gz").stat().st_mode & 0o777 == 0o600
    for name, option, word in (
        ("snapshot.json", ("check", "--from"), "remap-failed"),
        ("kernel.log", ("classify", "--kernel-log"), "gpu_hardware"),
    ):
        (machine.root / name).write_bytes(files[name])
        assert word in machine.cli(*option, machine.root / name, "--json").stdout


def test_what_is_the_users_is_left_out_unless_asked_and_secrets_always(machine, tools):
    machine.xid(31, 2, "pid=7, name=hush-xid, Ch 00000008")
    machine.kernel_says("hush-segv[7]: segfault at 0 ip 00007f sp 00007f error 4 in libhush.so")
    machine.hook("periodic")
    context = context_of(machine)
    context.record(
        context.event("job", "application", "an error", detail={"evidence": ["hush-out"]})
    )
    gpu = Gpu(0, processes=(Process(7, name="hush-process"),))
    kept = unpack(keep_bundle(context, HealthReport(Snapshot(gpus=(gpu,)), CheckReport())))
    machine.configure(
        notify={"webhook": "http://127.0.0.1:1/s3cret", "command": ["/bin/true", "s3cret"]},
        scripts={"mine": {"command": ["/bin/true", "s3cret"]}},
    )
    plain, asked = (b"".join(bundle(machine, *more).values()) for more in ((), ("--job-output",)))
    assert b"hush" not in plain + b"".join(kept.values())
    assert b"Ch 00000008" in plain
    assert all(word in asked for word in (b"hush-xid", b"hush-segv", b"hush-out", b"hush-smi"))
    assert not any(word in plain + asked for word in (b"s3cret", b"127.0.0.1"))


def test_evidence_from_before_a_repair_reaches_a_later_bundle(machine):
    machine.nvml("2.remap_pending=1")
    machine.xid(63, 2, "before the reboot")
    path = Path(keep_bundle(context_of(machine), health_of(machine)))
    assert path.parent == machine.state / "bundles"
    assert (path.parent.stat().st_mode | path.stat().st_mode) & 0o077 == 0
    path.unlink()
    machine.heal()
    machine.reboot()
    files = bundle(machine)
    earlier = {Path(name).name: data for name, data in files.items() if "earlier/" in name}
    assert json.loads(earlier["snapshot.json"])["gpus"][2]["memory"]["remap_pending"] is True
    assert b"before the reboot" in earlier["kernel.log"]


def test_a_gpu_that_is_gone_keeps_its_serial(machine):
    keep_bundle(context_of(machine), health_of(machine))
    save_drain_record(machine, REMAP._replace(gpu=3), gpu_keys={"3": machine.uuid(3)})
    machine.unplug_last_gpu()
    assert b"Serial: 16500n13" in bundle(machine)["summary.txt"]


def test_a_hung_driver_does_not_fail_it(machine, tools):
    machine.configure(limits={"probe_seconds": 1})
    machine.nvml("init=!hang")
    files = bundle(machine)
    assert b"fail: driver" in files["summary.txt"]
    assert b"nvidia-smi.txt: not run: the driver hangs" in files["summary.txt"]
    assert gzip.decompress(files["nvidia-bug-report.log.gz"]) == b"report --safe-mode\n"


def test_tools_that_hang_are_ended_and_their_start_is_kept(machine, monkeypatch):
    monkeypatch.setattr(vendor_tools, "BUG_REPORT_SECONDS", 0.7)
    machine.configure(limits={"probe_seconds": 0.7})
    script(machine.root / "nvidia_smi", "echo begun; sleep 600")
    script(machine.root / "bug_report", "echo begun > nvidia-bug-report.log; sleep 600")
    files = unpack(keep_bundle(context_of(machine), NO_GPUS))
    for name in ("nvidia-smi.txt", "nvidia-bug-report.log"):
        assert (files[name], missing(files)[name]) == (b"begun\n", "no answer in 0.7 s")


def test_a_bug_report_cannot_fill_the_disk(machine):
    program = script(machine.root / "bug_report", 'yes > "$2"')
    output = vendor_tools.bug_report(str(program), False, 1 << 20)
    assert (len(output.data), output.error) == (1 << 20, "cut off at 1 MB")


def test_whatever_else_is_broken_is_listed(machine):
    machine.kmsg.unlink()
    machine.configure(paths={"baseline": machine.root / "absent.json"})
    (machine.state / "history.db").mkdir(parents=True)
    files = bundle(machine, "--no-bug-report")
    parts = {"kernel.log", "nvidia-smi.txt", "timeline.txt", "dcgm", "nvidia-bug-report.log"}
    assert set(missing(files)) == {*parts, "some checks"}
    assert b"16500n12" in files["summary.txt"]


def test_it_keeps_off_the_gpus_during_a_reset(machine, tools):
    machine.hook("periodic")
    context_of(machine).state.set_flag(RESETTING)
    machine.nvml("init=!crash")
    files = bundle(machine)
    assert json.loads(files["snapshot.json"])["driver"]["state"] == "ok"
    assert not any(name.startswith("nvidia") for name in files)


def test_a_storm_keeps_its_first_and_last_lines(machine):
    machine.kernel_says(*(f"NVRM: line {number}." for number in range(9000)))
    files = unpack(keep_bundle(context_of(machine), NO_GPUS))
    lines = files["kernel.log"].splitlines()
    assert (len(lines), lines[1][-7:], lines[-1][-10:]) == (1500, b"line 0.", b"line 8999.")
    assert "of the 9001 lines" in missing(files)["kernel.log"]


def test_planted_links_are_not_followed(machine, tmp_path):
    victim = tmp_path / "victim"
    victim.write_text("private")
    (machine.root / "case.tar.gz").symlink_to(victim)
    (machine.state / "dcgm").mkdir(parents=True)
    (machine.state / "dcgm/link.json").symlink_to(victim)
    os.mkfifo(machine.state / "dcgm/pipe.json")
    script(machine.root / "bug_report", f'ln -s {victim} "$2"')
    assert b"private" not in b"".join(bundle(machine).values())
    assert victim.read_text() == "private"
    (machine.state / "bundles").symlink_to(tmp_path)
    with pytest.raises(GpuHealthError, match="symbolic link"):
        keep_bundle(context_of(machine), NO_GPUS)


@pytest.mark.parametrize("name", ["absent/x.tar.gz", "sys", "pipe"])
def test_a_bad_output_is_refused_before_any_work(machine, name):
    os.mkfifo(machine.root / "pipe")
    result = machine.cli("bundle", "--output", machine.root / name)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert name in result.stderr


def test_a_write_that_fails_leaves_the_old_file_and_no_other(machine, tmp_path):
    output = tmp_path / "out" / "x.tar.gz"
    output.parent.mkdir()
    output.write_text("old")
    shell = 'ulimit -f 1; PYTHONDONTWRITEBYTECODE=1 exec "$@"'  # Python would keep a cut-off .pyc
    limited = ["/bin/sh", "-c", shell, "sh", BIN / "gpuhealth"]
    result = subprocess.run(
        [*limited, "bundle", "-o", output], env=machine.env, capture_output=True
    )
    assert (result.returncode, b"x.tar.gz: File too large" in result.stderr) == (2, True)
    assert [path.read_text() for path in output.parent.iterdir()] == ["old"]


def test_it_can_be_piped(machine, tmp_path):
    argv = [BIN / "gpuhealth", "bundle", "-o", "-"]
    data = subprocess.run(argv, env=machine.env, capture_output=True, check=True).stdout
    assert b"Nothing: the checks pass." in gzip.decompress(data)


def test_the_store_is_bounded_and_the_newest_always_stays(machine, monkeypatch):
    monkeypatch.setattr(bundle_archive, "MAX_BYTES", 250)
    state = context_of(machine).state
    machine.write("bundles/.half-written", "", under=machine.state)
    paths = [bundle_archive.keep_archive(state, name, b"x" * 100) for name in "cba"]
    assert bundle_archive.kept_archives(state) == paths[1:]
    huge = bundle_archive.keep_archive(state, "huge", b"x" * 999)
    assert list(map(str, (machine.state / "bundles").iterdir())) == [huge]


def test_text_from_the_driver_stays_on_its_line(machine):
    look = HealthReport(
        Snapshot(driver=Driver("failed", detail="a\nb\x1b[2J\udcff")), CheckReport()
    )
    files = unpack(keep_bundle(context_of(machine), look))
    assert rb"failed: a\nb\x1b[2J\udcff" in files["summary.txt"]
