"""Recovery steps, the breaker and repeat offenders, on the real Slurm."""

import json
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import needs_slurm
from tests.support.dcgmi import FakeDcgmi
from tests.support.nvidia_smi import FakeNvidiaSmi
from tests.support.site import end_workers

pytestmark = needs_slurm

PENDING, REPAIRED = "2.remap_pending=1", "2.remap_pending=0"


@pytest.fixture
def dcgmi(site):
    return FakeDcgmi(site.n1.root)


def periodic(site, *faults):
    site.n1.nvml(*faults)
    site.n1.hook("periodic")
    site.settle()


def actions(machine):
    return [each["name"] for each in machine.json("history")["events"] if each["kind"] == "action"]


def levels(dcgmi):
    return [int(call[2]) for call in dcgmi.calls]


def test_a_pending_remap_is_repaired_with_no_human_step_once_the_jobs_end(site, dcgmi):
    site.n1.configure(recovery={"reset": True, "stop_for_reset": ["dcgm-exporter"]})
    smi = FakeNvidiaSmi(site.n1, [REPAIRED])
    job = site.cluster.sbatch("touch up.$SLURM_JOB_ID; sleep 60", "--gres=gpu:1", "-w", "n1")
    site.cluster.wait_for((site.cluster.work / f"up.{job}").exists)
    site.n1.nvml(PENDING)
    site.n1.hook("periodic")
    assert (
        site.reason()
        == "gpuhealth: remap-pending GPU2 a memory row waits to be remapped; reset the GPU"
    )
    plan = [step["step"] for step in site.n1.json("recover")["plan"]]
    assert plan == ["wait", "evidence", "reset", "diagnose", "resume"]
    assert not smi.calls + dcgmi.calls
    site.cluster.run("scancel", job)
    site.wait_until_in_service()
    site.settle()
    assert smi.calls[1:] == [
        "systemctl stop --job-mode=ignore-requirements -- dcgm-exporter",
        "--gpu-reset -i 2",
        "systemctl start -- dcgm-exporter",
    ]
    assert levels(dcgmi) == [3]
    assert actions(site.n1) == ["drain", "evidence", "reset", "resume"]


def test_with_reset_off_the_reason_has_the_command_and_the_node_returns_after_it(site, dcgmi):
    smi = FakeNvidiaSmi(site.n1, [REPAIRED])
    periodic(site, PENDING)
    periodic(site)
    assert site.reason().endswith("; reset the GPU (nvidia-smi -r -i 2)")
    periodic(site, REPAIRED)
    assert not site.reason()
    assert not smi.calls
    assert levels(dcgmi) == [3]


def test_the_third_fault_stays_drained_with_a_bundle_until_an_admin_releases_it(site, dcgmi):
    site.n1.configure(recovery={"reset": True})
    smi = FakeNvidiaSmi(site.n1, [REPAIRED])
    for _ in range(2):
        periodic(site, PENDING)
        assert not site.reason()
    periodic(site, PENDING)
    periodic(site, REPAIRED)
    assert site.reason().endswith("[quarantined: 3 faults in 30 days]")
    assert (len(smi.calls), levels(dcgmi)) == (2, [3, 4, 4])
    with tarfile.open(site.n1.json("recover")["bundle"]) as bundle:
        assert any("dcgm" in name for name in bundle.getnames())
    assert site.n1.cli("resume").returncode == 0
    assert actions(site.n1)[-2:] == ["release", "resume"]


def test_a_failed_remap_goes_straight_to_rma(site, dcgmi):
    site.n1.configure(recovery={"reset": True, "reboot": True})
    smi = FakeNvidiaSmi(site.n1)
    periodic(site, PENDING, "2.remap_failed=1")
    assert site.reason().startswith("gpuhealth: remap-failed GPU2")
    assert site.reason().endswith("[RMA]")
    assert not smi.calls
    assert site.n1.json("recover")["bundle"]


@pytest.mark.parametrize("when", ["before", "after", "edited"])
def test_a_node_that_an_admin_drained_is_never_touched(site, dcgmi, when):
    smi = FakeNvidiaSmi(site.n1, [REPAIRED])
    if when != "before":
        periodic(site, PENDING)
    reason = site.reason() + " - ticket 7" if when == "edited" else "new fans"
    site.admin("State=DRAIN", f"Reason={reason}")
    site.n1.configure(recovery={"reset": True})
    periodic(site, PENDING)
    periodic(site, REPAIRED)
    assert site.reason() == reason
    assert not smi.calls


def test_a_gpu_in_use_is_not_reset(site, dcgmi):
    site.n1.configure(recovery={"reset": True})
    smi = FakeNvidiaSmi(site.n1, [REPAIRED])
    periodic(site, PENDING, "2.processes=4321:900")
    assert site.reason().endswith("[waits for pid 4321, which uses the GPU]")
    assert not smi.calls
    periodic(site, "2.processes=")
    assert not site.reason()


@pytest.mark.parametrize("afterwards", ["repaired", "not repaired", "state lost"])
def test_a_reset_that_does_not_help_leads_to_one_reboot(site, dcgmi, afterwards):
    site.n1.configure(recovery={"reset": True, "reboot": True})
    FakeNvidiaSmi(site.n1)
    site.n1.nvml(PENDING)
    site.n1.hook("periodic")
    site.wait_for_reason("[rebooting] : reboot issued")
    end_workers(site.n1)
    site.n1.reboot()
    site.cluster.boot_node("n1")
    site.cluster.wait_for(lambda: site.cluster.show_node("n1")["State"] == "IDLE+DRAIN")
    if afterwards == "state lost":
        shutil.rmtree(site.n1.state)
    periodic(site, REPAIRED if afterwards == "repaired" else PENDING)
    periodic(site)
    ending = {
        "repaired": "",
        "not repaired": "[needs a person: a reboot did not fix it]",
        "state lost": "[needs a person: the node lost its state while rebooting]",
    }[afterwards]
    assert site.reason().endswith(ending) and bool(site.reason()) == bool(ending)
    assert actions(site.n1).count("reboot") == (afterwards != "state lost")


def test_reboots_take_turns(site, dcgmi):
    site.n1.configure(recovery={"reboot": True, "max_reboots_at_once": 1})
    site.admin(
        "State=DRAIN", "Reason=gpuhealth: driver hung; reboot the node [rebooting]", name="n2"
    )
    periodic(site, "1.lost=1")
    assert site.reason().endswith("[waits its turn to reboot]")


def test_heat_gets_a_power_cap_that_expires(site, dcgmi):
    site.n1.configure(recovery={"power_cap": True})
    smi = FakeNvidiaSmi(site.n1)
    periodic(site, "1.reasons=72")
    periodic(site, "1.reasons=0")
    assert not site.reason()
    persistent = json.loads((site.n1.state / "memo.json").read_text())
    persistent["power_caps"][0]["since"] -= 26 * 3600
    (site.n1.state / "memo.json").write_text(json.dumps(persistent))
    periodic(site)
    assert smi.calls == [f"-i {site.n1.uuid(1)} -pl {watts}" for watts in (560, 700)]


def test_an_admin_can_approve_the_reset_that_an_xid_needs(site, dcgmi):
    smi = FakeNvidiaSmi(site.n1)
    periodic(site)
    site.n1.xid(119, 1)
    periodic(site)
    assert site.reason().endswith("(gpuhealth recover --run --allow reset)")
    assert site.n1.cli("recover", "--run").returncode == 1
    assert site.n1.cli("recover", "--run", "--allow", "reset").returncode == 0
    assert smi.calls == ["--gpu-reset -i 1"]
    assert not site.reason()


def test_the_breaker_keeps_a_degraded_node_in_service_but_not_a_broken_one(site):
    for machine in site.machines:
        machine.configure(breaker={"min_nodes": 1})
        machine.nvml("0.width=8")
    assert site.n2.hook("prolog", job=998).returncode == 1
    site.settle()
    site.cluster.wait_for_job(site.cluster.sbatch("true", "--gres=gpu:4"), "COMPLETED")
    assert not site.reason()
    assert (actions(site.n2).count("breaker"), actions(site.n1)) == (1, ["breaker-hold"])
    periodic(site, PENDING)
    assert "remap-pending" in site.reason()


def test_the_breaker_holds_when_nodes_drain_in_the_same_moment(site):
    for machine in site.machines:
        machine.configure(breaker={"min_nodes": 1})
        machine.nvml("0.width=8")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda machine: machine.hook("periodic"), site.machines))
    site.settle()
    assert bool(site.reason("n1")) + bool(site.reason("n2")) == 1


def test_a_silence_keeps_a_check_from_draining(site):
    assert (
        site.n1.cli("silence", "pcie-width", "--gpu", 0, "--for", "1h", "--why", "riser").returncode
        == 0
    )
    periodic(site, "0.width=8")
    assert not site.reason()
    periodic(site, "1.width=8")
    assert "pcie-width GPU1 link is x8, not x16;" in site.reason()


def test_a_rate_warns_then_is_diagnosed_then_drains(site, dcgmi):
    periodic(site)
    periodic(site, "1.replays=100000")
    assert (site.reason(), dcgmi.calls) == ("", [])
    periodic(site, "1.replays=200000")
    assert (site.reason(), levels(dcgmi)) == ("", [2])
    for replays in (300000, 20000, 90000):  # the counter is reset on the way
        periodic(site, f"1.replays={replays}")
    assert site.reason().startswith("gpuhealth: replay-rate GPU1 190000 PCIe replays in 1 h")


def test_level_1_after_a_boot_if_the_site_asks(site, dcgmi):
    site.n1.configure(dcgm={"after_boot": 1})
    periodic(site)
    site.n1.reboot()
    periodic(site)
    periodic(site)
    assert (site.reason(), levels(dcgmi)) == ("", [1])


def test_a_repaired_rate_does_not_drain_again_for_its_old_counts(site, dcgmi):
    site.n1.configure(recovery={"reset": True}, rates={"ecc-rate": {"diagnose": 0, "drain": 30}})
    FakeNvidiaSmi(site.n1, ["1.sbe=0"])
    dcgmi.behave("pass", held=True)
    for errors in (0, 10, 20, 30):
        site.n1.nvml(f"1.sbe={errors}")
        site.n1.hook("periodic")
    dcgmi.wait_for("start")
    site.n1.hook("periodic")
    dcgmi.release()
    site.wait_until_in_service()


def test_a_manual_reset_ends_an_xid_too_and_the_reason_names_what_is_left(site, dcgmi):
    periodic(site, PENDING)
    site.n1.xid(48, 2)
    periodic(site, "0.width=8")
    periodic(site, REPAIRED)
    assert site.reason().startswith("gpuhealth: pcie-width GPU0")
    periodic(site, "0.width=16")
    assert not site.reason()


def test_what_comes_with_an_upgrade_is_no_strike(site, dcgmi):
    for _ in range(3):
        periodic(site, "init=!18")
        assert site.reason()
        site.n1.heal()
        periodic(site)
    assert (site.reason(), levels(dcgmi)) == ("", [1, 1, 1])


def test_one_fault_counts_once_however_often_the_node_is_resumed(site):
    for _ in range(3):
        periodic(site, PENDING)
        assert site.reason().endswith("(nvidia-smi -r -i 2)")
        site.n1.cli("resume", "--force")


def test_a_silence_ends_what_a_log_line_asked_for(site, dcgmi):
    periodic(site)
    site.n1.xid(62, 0)
    periodic(site)
    assert "xid-62" in site.reason()
    site.n1.cli("silence", "xid-62", "--for", "1d", "--why", "a driver bug")
    site.wait_until_in_service()


def test_a_node_that_could_not_be_validated_returns_once_it_can(site):
    periodic(site, PENDING)
    periodic(site, REPAIRED)
    assert site.reason().endswith("[checks pass, but no DCGM can prove it: gpuhealth resume]")
    FakeDcgmi(site.n1.root)
    periodic(site)
    assert not site.reason()
