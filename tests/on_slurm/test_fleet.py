import re

from tests.support.cluster import needs_slurm

pytestmark = needs_slurm


def statuses(site):
    return {node["name"]: node["status"] for node in site.n1.json("status")["nodes"]}


def test_status_from_slurm_alone_and_then_with_reports(site, tmp_path):
    assert "n[1-2]  ok\n" in site.n1.cli("status").stdout
    site.admin("State=DRAIN", "Reason=new fans", name="n2")
    assert re.search(r"n2  warn  out since \S+  new fans\n", site.n1.cli("status").stdout)
    site.admin("State=RESUME", name="n2")
    for machine in site.machines:
        machine.configure(paths={"fleet": tmp_path / "fleet"})
    site.n1.hook("periodic")
    assert statuses(site) == {"n1": "ok", "n2": "stale"}
    site.n2.hook("periodic")
    # After a resume, Slurm may show a node as not responding until its next ping.
    site.cluster.wait_for(lambda: statuses(site) == {"n1": "ok", "n2": "ok"}, "both nodes ok")
