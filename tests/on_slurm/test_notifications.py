"""Notifications and the textfile follow a node out and back, on the real Slurm."""

from tests.support.cluster import needs_slurm
from tests.support.dcgmi import FakeDcgmi
from tests.support.nvidia_smi import FakeNvidiaSmi
from tests.support.webhook import Webhook

pytestmark = needs_slurm


def test_admins_are_notified_of_a_drain_and_a_return_once_each_though_the_webhook_was_down(site):
    FakeDcgmi(site.n1.root)
    textfile = site.n1.root / "gpuhealth.prom"

    def periodic(answer):
        site.n1.nvml(answer)
        site.n1.hook("periodic")
        site.settle()
        return textfile.read_text().splitlines()

    with Webhook() as webhook:
        webhook.status = lambda text: 503 if len(webhook.requests) <= 3 else 200
        site.n1.configure(notify={"webhook": webhook.address}, paths={"textfile": textfile})
        assert "gpuhealth_drained 1.0" in periodic("2.remap_pending=1")
        periodic("2.remap_pending=1")
        assert "gpuhealth_drained 0.0" in periodic("2.remap_pending=0")
    drained, back = webhook.texts
    assert drained.startswith("n1 drained: remap-pending GPU2 ")
    assert back.startswith("n1: back in service ")


def test_a_node_that_repairs_itself_sends_one_message_and_one_that_cannot_says_so(site):
    FakeDcgmi(site.n1.root)
    with Webhook() as webhook:
        site.n1.configure(notify={"webhook": webhook.address}, recovery={"reset": True})
        for after_reset in (["2.remap_pending=0"], []):
            FakeNvidiaSmi(site.n1, after_reset)
            site.n1.nvml("2.remap_pending=1")
            site.n1.hook("periodic")
            site.settle()
    back, stuck = webhook.texts
    assert back.startswith("n1: back in service (reset, then the checks and DCGM level 3 pass)")
    assert stuck.endswith("[a reset did not fix it: scontrol reboot n1]")
