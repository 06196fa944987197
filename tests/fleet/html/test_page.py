"""The page, as Chromium shows it."""

import json
import os
import re
import subprocess
import time

import pytest

from slurm_gpuhealth.demo.fleet import simulate_fleet
from slurm_gpuhealth.fleet.html import page as build
from slurm_gpuhealth.model.clock import DAY
from slurm_gpuhealth.model.report import (
    Entry,
    Fleet,
    FleetNode,
    GpuRecord,
    JobEnd,
    Report,
    ReportFinding,
    Setup,
    Skipped,
    TemperaturePoint,
)
from slurm_gpuhealth.model.slurm import NodeState
from slurm_gpuhealth.slurm.hostlist import expand, fold
from tests.support.browser import Browser, needs_browser
from tests.support.crowded_fleet import crowded_fleet
from tests.support.machine import BIN

NOW = time.time()
FOCUSED = "document.activeElement.ariaLabel"
MARKUP = "\"'></script><!--details--><img src=x onerror=\"document.title='ran'\">{{7*7}}"


def cli(config, *arguments):
    argv = [BIN / "gpuhealth", "--config", config, *arguments]
    return subprocess.run(argv, capture_output=True, text=True)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return simulate_fleet(str(tmp_path_factory.mktemp("fleet")))


@pytest.fixture(scope="module")
def page(config, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "fleet.html"
    assert cli(config, "report", "--output", path).returncode == 0
    return path


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("chromium")) as running:
        yield running


@pytest.fixture
def browser(chromium):
    yield chromium
    assert chromium.errors == []
    assert all(url.startswith("file:") and ".html" in url for url in chromium.requests)


@pytest.fixture
def demo(browser, page):
    """The demo's page with no filter. It is loaded again only if a test has left it."""
    if browser.value("[location.pathname, innerWidth]") == [str(page), 1280]:
        browser.value("location.hash = ''")
        browser.wait_for("!panel.open && matches.hidden")
    else:
        browser.open(page)
    return browser


def saved(folder, fleet, blocks, chosen=None):
    (folder / "made.html").write_bytes(build.render(fleet, blocks, NOW - 30 * DAY, chosen))
    return folder / "made.html"


def each_of(browser, selector, expression):
    return browser.value(f"[...document.querySelectorAll('{selector}')].map(e => {expression})")


def search(browser, text):
    """Type the text over the last search, and return the node set that the page names."""
    browser.value("search.focus(), search.select()")
    browser.type(text)
    return browser.text("#found code")


def column(browser, table, name):
    cells = each_of(browser, f"#{table} tr:not([hidden]) .{name}", "e.innerText")
    return [" ".join(cell.split()) for cell in cells]


def show_node(browser, name):
    browser.value(f"location.hash = 'node={name}'")
    browser.wait_for(f"panel.open && node.textContent.startsWith('{name} ')")


def marked_gpus(browser):
    mark = "[e.closest('tr').cells[0].textContent, e.textContent]"
    return each_of(browser, "#about td b.is-out", mark)


@needs_browser
@pytest.mark.parametrize("script", [True, False])
def test_it_says_what_the_commands_say(browser, config, page, script):
    def answer(command, *more):
        return json.loads(cli(config, command, "--json", *more).stdout)

    browser.open(page, script=script)
    status = answer("status", "--since=30d")
    labels = [f"{node['name']} {node['status']}" for node in status["nodes"]]
    assert each_of(browser, "#map a", "e.ariaLabel") == labels
    states = [block["name"] + block["state"] for block in answer("blocks")["blocks"]]
    assert each_of(browser, "#map h3", "e.textContent") == states
    assert f"{sum(node['out'] for node in status['nodes'])} are drained" in browser.text("h1")
    traits = [trait for incident in status["incidents"] for trait in incident["shared"]]
    assert traits and all(trait["value"] in browser.text("#incidents") for trait in traits)
    lemons = answer("lemons")["lemons"]
    assert lemons and all(lemon["action"] in browser.text("#lemons") for lemon in lemons)
    assert "hw-slowdown" in browser.text("#attention")
    assert "hw-slowdown" in browser.text("#by-cause")
    assert browser.value("document.querySelector('#over-time rect').getBBox().height") > 0


@needs_browser
def test_a_click_shows_a_nodes_timeline_and_temperatures(browser, page):
    browser.open(page)
    browser.click('#map a[href="#node=gpu033"]')
    browser.wait_for("panel.open")
    for words in ("gpu033", "rack03", "fault: hw-slowdown", "°C", "SIM-gpu033-7"):
        assert words in browser.text("#panel")
    assert browser.value("panel.querySelector('path').getBBox().width") > 500
    browser.click("#close")
    browser.wait_for("!panel.open && !location.hash")
    browser.open(page, "#node=gpu200")
    assert browser.text("#node").startswith("gpu200")


@needs_browser
def test_the_keyboard_alone_will_do(browser, page):
    browser.open(page)
    browser.press("Tab", "Tab", "Tab")
    assert browser.value(FOCUSED).startswith("gpu001")
    browser.press("ArrowDown", "ArrowDown", "ArrowDown", "ArrowRight", "ArrowUp", "ArrowRight")
    assert browser.text("#pointed").startswith("gpu034: fail, gpuhealth: hw-slowdown")
    browser.press("Enter")
    browser.wait_for("panel.open")
    browser.press("Escape")
    browser.wait_for("!panel.open && !location.hash")
    assert browser.value(FOCUSED) == "gpu034 fail"
    browser.press("Tab")
    assert browser.value("!!document.activeElement.closest('#attention')")


@needs_browser
def test_search_narrows_the_map(browser, page):
    browser.open(page)
    browser.click("#search")
    browser.type("HW-slow")
    assert each_of(browser, ".block:not([hidden]) b", "e.textContent") == ["rack03"]
    assert set(each_of(browser, ".block:not([hidden]) a:not(.faded)", "e.className")) == {"fail"}
    browser.press("Enter")
    browser.wait_for("panel.open")
    assert browser.text("#node").startswith("gpu033")


@needs_browser
def test_a_search_for_a_check_finds_the_nodes_that_the_page_counts(demo):
    counted = each_of(demo, "#by-cause tr", "[e.cells[0].innerText, e.cells[3].innerText]")
    assert ["xid-119", "on 7 nodes"] in counted
    for check, nodes in counted:
        found = set(expand(search(demo, check)))
        if check == "xid-48":  # Lemons names it, for faults before the period
            found.remove("gpu002")
        assert len(found) == int(nodes.split()[1]), check
    demo.click('#by-cause a[href="#search=xid-119"]')
    demo.wait_for("search.value == 'xid-119'")
    assert demo.text("#found") == "7 of 256 nodes match: gpu[005-008,021-023]"
    assert all("xid-119" in line for line in each_of(demo, "#why li", "e.innerText"))
    demo.click("#why a")
    demo.wait_for("panel.open")
    assert demo.text("#node").startswith("gpu005") and "xid-119" in demo.text("#about tr.hit")


@needs_browser
@pytest.mark.parametrize(
    ("text", "nodes", "caveat"),
    [
        ("SIM-gpu200-3", "gpu200", ""),
        ("SIM-gpu029-5", "gpu[002,029]", ""),  # it failed in both
        ("575.51.03", "gpu[005-008,021-024]", ""),
        ("driver 575 ok", "gpu[005,007,021,023-024]", ""),
        ("job 4242", "gpu[049-096]", ""),
        ("rack02 out", "gpu[020,022]", ""),
        ("degraded gpu[040-070]", "gpu[040-048,065-070]", ""),
        ("stale,warn", "gpu[019,031]", ""),
        ("silent", "gpu031", ""),
        ("GPU3 link is x8, not x16; reboot", "gpu020", ""),
        ("[rebooting]", "gpu076", ""),
        ("gpu[001-016,020]", "gpu[001-016,020]", ""),
        (" 'GPU[001-016,020]' fail ", "gpu[006,008,020]", ""),
        ("gpu00[1-2],gpu1[0-1][8-9]", "gpu[001-002,108-109,118-119]", ""),
        ("gpu029, gpu100\ngpu101 gpu999", "gpu[029,100-101]", "Not on this page: gpu999."),
        ("gpu[255-300]", "gpu[255-256]", "Not on this page: gpu[257-300]."),
        ("gpu[9-1]", "", "Not on this page: gpu[9-1]."),
        ("gpu[256-99999999999]", "gpu256", "Only the first 100,000 names count."),
        ("gpu25", "gpu[250-256]", "Found only as part of a longer word: gpu25."),
        ("gpu[001-", "", ""),
        (".* (\\", "", ""),
    ],
)
def test_search_takes_all_that_the_page_shows(demo, text, nodes, caveat):
    assert search(demo, text) == nodes
    assert demo.text("#caveat") == caveat
    lit = each_of(demo, ".block:not([hidden]) a:not(.faded)", "e.ariaLabel.split(' ')[0]")
    assert fold(lit) == nodes


@needs_browser
def test_search_filters_the_tables(demo):
    search(demo, "gpu[021-022,040]")
    assert column(demo, "attention", "count") == ["1 of 13", "1 of 3"]
    assert column(demo, "attention", "nodes")[0] == "gpu[033-045] gpu040"
    assert column(demo, "incidents", "count") == ["2 of 7", "1 of 13"]
    assert "No row matches" in demo.text("#lemons") and "RMA" not in demo.text("#lemons")
    search(demo, "cluster")  # only a row has this word
    assert column(demo, "incidents", "count") == ["7"] and not column(demo, "attention", "count")
    search(demo, " ")
    assert column(demo, "attention", "count") == ["13", "3", "1", "1", "1", "1"]
    assert "No row matches" not in demo.text("main") and "nodes match" not in demo.text("main")


@needs_browser
def test_tables_and_the_map_say_which_nodes_are_out(demo, config):
    status = json.loads(cli(config, "status", "--json").stdout)
    out = [node["name"] for node in status["nodes"] if node["out"]]
    assert each_of(demo, "#map [data-out]", "e.ariaLabel.split(' ')[0]") == out
    said = [cell.split(" since ")[0] for cell in column(demo, "attention", "out")]
    assert said == ["all", "all", "yes", "yes", "no", "no"]
    assert column(demo, "incidents", "out")[0].startswith("gpu006, gpu008, gpu022 since ")
    assert column(demo, "lemons", "out") == ["no", "none"]


@needs_browser
def test_the_figures_are_those_of_stats(demo, config):
    figures = json.loads(cli(config, "stats", "--json").stdout)
    totals, causes, lengths = each_of(
        demo, "#stats table", "[...e.rows].map(row => [...row.cells].map(cell => cell.innerText))"
    )
    first = {name: float(re.match("[\\d,.]+", text)[0].replace(",", "")) for name, text in totals}
    assert first == {  # the open drains have grown since the page was written
        "Availability": pytest.approx(100 * figures["availability"], abs=0.01),
        "Faults": figures["faults"],
        "MTBF of a node": pytest.approx(figures["mtbf_hours"] / 24, abs=0.2),
        "Time to repair": pytest.approx(figures["mttr_hours"] * 60, abs=0.1),
        "Jobs interrupted": figures["jobs_interrupted"],
        "GPU-hours lost": pytest.approx(figures["gpu_hours_lost"], rel=0.01),
    }
    assert {name: int(faults) for name, faults, *_ in causes[1:]} == {
        row["cause"]: row["faults"] for row in figures["by_cause"]
    }
    assert lengths[-1][:2] == ["256", f"{figures['run_lengths'][-1]['mtbf_hours']:.1f} h"]
    assert "gpu031: silent" in demo.text("#stats")
    assert figures["by_account"][0]["account"] not in demo.value("document.body.textContent")


@needs_browser
def test_the_gpu_to_send_back_is_marked_where_it_is_today(demo):
    show_node(demo, "gpu029")
    assert marked_gpus(demo) == [["5", "send back (RMA)"]]
    show_node(demo, "gpu002")  # its GPU2 is another by now
    assert marked_gpus(demo) == [] and "SIM-gpu029-5, now in gpu029" in demo.text("#about")
    show_node(demo, "gpu058")
    assert marked_gpus(demo) == [["6", "bad slot"]]


@needs_browser
def test_a_reading_is_headed_by_its_time(demo):
    for name, old in (("gpu031", True), ("gpu030", False)):
        show_node(demo, name)
        reported = re.search("last report (.*)", demo.text("#about"))[1]
        assert each_of(demo, "#about th", "e.innerText")[3] == f"On {reported}"
        assert ("was 8 days old" in demo.text("#about")) == old
    assert demo.text("#age") == ""


@needs_browser
def test_back_restores_the_filter_and_what_it_did(demo, tmp_path):
    def state():
        shown = column(demo, "attention", "count"), demo.text("#found code")
        return demo.value("[search.value, trouble.checked, panel.open]"), *shown

    search(demo, "575.51.03")
    demo.click("#trouble")
    filtered = (["575.51.03", True, False], ["3"], "gpu[006,008,022]")
    assert state() == filtered
    demo.click("#attention tr:not([hidden]) a")
    demo.wait_for("panel.open && location.hash.includes('search=575')")
    demo.click("#close")
    demo.wait_for("!location.hash.includes('node=')")
    search(demo, "gpu020")
    demo.back()  # within the page
    assert state() == filtered
    demo.value("addEventListener('unload', () => {})")  # or Chromium may keep the page alive
    demo.call("Page.navigate", url=saved(tmp_path, Fleet((), NOW), {}).as_uri())
    demo.wait_for("location.pathname.endsWith('made.html') && document.readyState == 'complete'")
    demo.back()
    assert state() == filtered


@needs_browser
def test_no_advice_is_off_the_screen_at_any_width(demo):
    hidden = "e.scrollWidth > e.clientWidth || e.getBoundingClientRect().right > innerWidth"
    show_node(demo, "gpu029")
    for width in (320, 380, 800, 1130):
        size = {"width": width, "height": 700, "deviceScaleFactor": 1, "mobile": False}
        demo.call("Emulation.setDeviceMetricsOverride", **size)
        parts = each_of(demo, "html, .card, .scroll, td.text, #about", f"({hidden}) && e.innerText")
        assert set(parts) == {False}, width


@needs_browser
def test_long_lists_are_whole_with_links_and_late_rows_are_found(browser, tmp_path):
    scattered = [f"n{number}" for number in range(2, 600, 2)]
    nodes = [FleetNode(name, "fail", "hot", cause="xid-13") for name in scattered]
    nodes += [FleetNode(f"m{n}", "warn", "", cause=f"xid-13{n}") for n in range(40)]
    dead = NodeState("dead", "DOWN", reason_time=NOW - 2 * DAY)
    nodes.append(FleetNode("dead", "stale", "", "", "silent", True, dead.reason_time, slurm=dead))
    browser.open(saved(tmp_path, Fleet(tuple(nodes), NOW - DAY), {}))
    assert browser.text("#age") == "24 hours ago"
    since = time.strftime("%b %d, %H:%M", time.localtime(dead.reason_time))
    assert column(browser, "attention", "out")[:2] == ["none", f"yes since {since}"]
    browser.click("#attention summary")
    browser.wait_for("!!document.querySelector('#attention details a')")
    assert browser.text("#attention summary") == fold(scattered)
    assert set(each_of(browser, "#attention details a", "e.hash")) == {
        f"#node={name}" for name in scattered
    }
    assert len(column(browser, "attention", "count")) == 25
    assert search(browser, "xid-13") == fold(scattered)  # and not xid-137
    assert search(browser, "xid-1339") == "m39" and column(browser, "attention", "nodes") == ["m39"]
    assert search(browser, "m[8-11] dead") == "m[8-11],dead"
    search(browser, " ")
    browser.click("#attention .all")
    assert len(column(browser, "attention", "count")) == 42


@needs_browser
def test_a_partial_report_says_so_and_judges_by_the_whole_fleet(browser, config, tmp_path):
    done = cli(config, "report", "-o", tmp_path / "w.html", "-w", "gpu[029,046-049],typo", "--json")
    assert json.loads(done.stdout)["node_count"] == 6
    browser.open(tmp_path / "w.html")
    assert "(partial)" in browser.value("document.title") and "6 chosen" in browser.text("h1")
    assert "gpu[029,046-049],typo. It leaves out 251 other nodes" in browser.text("#partial")
    assert each_of(browser, ".block", "e.textContent")[1:] == [
        "rack03degraded3 of 16 shown; 13 of the 16 are out",
        "rack04healthy1 of 16 shown",
        "In no block",
    ]
    assert "send it back" in browser.text("#lemons") and "gpu058" not in browser.text("#lemons")
    assert "30 days, 150.0 node-days" in browser.text("#stats")  # of the five that exist
    assert set(each_of(browser, "#lemons a", "e.textContent")) == {"gpu029"}


@needs_browser
def test_a_finding_marks_its_gpu_until_that_is_replaced(browser, tmp_path):
    def node(name, *findings, **more):
        gpus = tuple(GpuRecord(index, serial=f"S{index}") for index in range(3))
        report = Report(name, NOW, "fail", "remap-failed", step="RMA", gpus=gpus, findings=findings)
        return FleetNode(name, "fail", "why", cause=report.cause, report=report._replace(**more))

    bad = ReportFinding("remap-failed", "fail", 1, "no spare row", "replace it", "S1")
    nodes = (
        node("new", bad, ReportFinding("pcie-width", "warn", 2, "x8", "reseat"), observing=True),
        node("old", faults=(Entry(NOW - 9, bad.check, gpu=2), Entry(NOW, "xid-13", gpu=0))),
        node("swapped", bad._replace(serial="gone", cleared=True)),
    )
    browser.open(saved(tmp_path, Fleet(nodes, NOW), {}))
    assert search(browser, "reseat observing") == "new"
    show_node(browser, "new")
    assert marked_gpus(browser) == [["1", "send back (RMA)"], ["2", "pcie-width"]]
    show_node(browser, "old")
    assert marked_gpus(browser) == [["2", "send back (RMA)"]]
    show_node(browser, "swapped")
    assert marked_gpus(browser) == [] and "No longer seen: remap-failed" in browser.text("#about")


@needs_browser
def test_a_block_whose_other_nodes_were_not_asked_is_not_judged(browser, tmp_path):
    asked = Fleet((FleetNode("a1", "ok"), FleetNode("b1", "fail"), FleetNode("c1", "ok")), NOW)
    blocks = {"a": ("a1", "a2"), "b": ("b1", "b2"), "c": ("c1",)}
    browser.open(saved(tmp_path, asked, blocks, ["a1", "b1", "c1"]))
    assert each_of(browser, "#map h3 span", "e.textContent") == ["unknown", "degraded", "healthy"]
    assert "No other node was read" in browser.text("#partial")


@needs_browser
def test_states_differ_without_colour_in_both_schemes_and_on_a_phone(browser, page):
    grounds = set()
    for scheme in ("light", "dark"):
        browser.open(page, width=380, scheme=scheme)
        grounds.add(browser.value("getComputedStyle(document.body).backgroundColor"))
        signs = each_of(browser, "#map a", "[e.className, getComputedStyle(e, '::before').content]")
        assert len(set(dict(signs).values())) == 4
        assert browser.value("document.documentElement.scrollWidth") == 380
    assert len(grounds) == 2


@needs_browser
def test_foreign_text_stays_text(browser, tmp_path):
    text = f"{MARKUP}\u202e\ud800"
    entries = tuple(Entry(NOW - day * DAY, text, text, 0, text, text) for day in range(9))
    report = Report(
        text,
        NOW,
        setup=Setup(text, 1, driver=text),
        gpus=(GpuRecord(0, serial=text, slot=text),),
        faults=entries,
        actions=entries,
        jobs=(JobEnd(1, NOW, text, text, proven=True),),
        findings=(ReportFinding(text, "fail", 0, text, text),) * 2,
        temperatures=(TemperaturePoint(0, 10**9), TemperaturePoint(NOW, 70)),
    )
    node = FleetNode(text, "fail", text + "x" * 100_000, text, text, True, NOW, report)
    fleet = Fleet((node,), NOW, (Skipped(text, text),), (text,))
    browser.open(saved(tmp_path, fleet, {}, [text]))
    assert MARKUP in browser.text("#partial")
    path = saved(tmp_path, fleet, {text: (text,)})
    assert path.stat().st_size < 60_000
    browser.open(path)
    browser.click("#attention a")
    browser.wait_for("panel.open")
    for part in ("#notes", "#attention", "#map b", "#node", "#about"):
        assert MARKUP + "\\u202e" in browser.text(part)
    browser.click("#close")
    assert MARKUP in search(browser, "onerror") and MARKUP in browser.text("#why")
    assert browser.value("[document.images.length, document.scripts.length]") == [0, 2]


@needs_browser
def test_a_fleet_of_no_nodes_and_one_that_only_slurm_knows(browser, tmp_path):
    browser.open(saved(tmp_path, Fleet((), NOW), {}))
    assert browser.text("h1") == "No node is known" and browser.errors == []
    browser.open(saved(tmp_path, Fleet((FleetNode("n1", "ok"),), NOW), {}), "#node=n1")
    assert "No readings." in browser.text("#about")
    assert "Not known" in browser.text("#lemons") and "Not known" in browser.text("#stats")


@needs_browser
def test_a_page_that_would_be_too_large_leaves_out_old_events_and_says_so(
    browser, tmp_path, monkeypatch
):
    monkeypatch.setattr(build, "MAX_BYTES", 500_000)
    path = saved(tmp_path, *crowded_fleet(200, NOW))
    assert 450_000 < path.stat().st_size < 502_000
    shown = {}
    for node in ("gpu00190", "gpu00199"):
        browser.open(path, f"#node={node}")
        shown[node] = browser.text("#about")
        assert f"{node} 0 <" in shown[node] and "more left out" in shown[node]
    assert len(shown["gpu00190"]) > 2 * len(shown["gpu00199"])  # it has a fault
    browser.click("#close")
    assert search(browser, "xid-79") == "gpu[00000-00199]"  # though most such events are left out
    assert "so those were not searched" in browser.text("#caveat")


def test_many_long_rows_do_not_swell_the_page(monkeypatch):
    nodes = tuple(FleetNode(f"n{n}", "fail", cause=f"check{n // 10}") for n in range(100))
    for limit, value in (("_MAX_ROWS", 7), ("_MAX_NAMES", 40)):
        monkeypatch.setattr(build, limit, value)
        page = build.render(Fleet(nodes, NOW), {}, NOW - DAY).decode()
        rows = page.count("<tr data-nodes")
        assert rows == (7 if value == 7 else 4) and f">{10 - rows} more left out" in page


def test_the_command_names_a_torn_report_and_shows_the_rest(tmp_path):
    config = simulate_fleet(str(tmp_path))
    (tmp_path / "reports/gpu002.json").write_text('{"format": "gpuh')
    done = cli(config, "report", "--output=-", "-w", "gpu[001-003]")
    assert done.returncode == 0 and "gpu002.json: torn" in done.stdout
    assert done.stdout.count('tabindex="-1"') == 3 and 'aria-label="gpu002 stale"' in done.stdout


def test_the_figures_cover_the_pages_period_and_need_a_report(config):
    page = cli(config, "report", "--output=-", "-w", "gpu001", "--since=2d").stdout
    assert "2 days, 2.00 node-days" in page
    done = cli(config, "report", "--output=-", "-w", "typo")
    assert done.returncode == 0 and "node-days" not in done.stdout


def test_a_part_of_a_healthy_block_is_healthy(config):
    page = cli(config, "report", "--output=-", "-w", "gpu[049-050]").stdout
    assert '<b>rack04</b><span class="is-healthy">' in page and "rack05" not in page


def test_the_command_refuses_what_it_cannot_write(config, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for output in (tmp_path / "pipe", tmp_path, tmp_path / "no/such.html"):
        done = cli(config, "report", "--output", output)
        assert done.returncode == 2 and f"gpuhealth: {output}: " in done.stderr
    assert [path.is_fifo() for path in tmp_path.iterdir()] == [True]
