"""The size of the HTML report for 10,000 nodes, and how quickly Chromium answers on it."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from slurm_gpuhealth.demo.fleet import simulate_fleet
from slurm_gpuhealth.fleet.html.page import make_page, render
from slurm_gpuhealth.model.clock import DAY
from slurm_gpuhealth.node.context import load_settings
from tests.support.browser import CHROMIUM, Browser
from tests.support.crowded_fleet import crowded_fleet

NODES = 10_000
MEGABYTE = 1_000_000


def measure() -> list[tuple[str, str, str]]:
    """Return rows of (what, figure, bound)."""
    with tempfile.TemporaryDirectory() as folder:
        usual, crowded = Path(folder, "usual.html"), Path(folder, "crowded.html")
        config = load_settings(simulate_fleet(folder, NODES))
        since, began = time.time() - 30 * DAY, time.process_time()
        make_page(config, str(usual), since, None, False)
        seconds = time.process_time() - began
        crowded.write_bytes(render(*crowded_fleet(NODES, time.time()), since))
        rows = [(f"report: CPU time for {NODES:,} nodes", f"{seconds:.1f} s", "")]
        for what, page in (("simulated", usual), ("each with a long past", crowded)):
            size = f"{page.stat().st_size / MEGABYTE:.1f} MB"
            rows.append((f"report: {NODES:,} nodes, {what}", size, "under 10 MB"))
        if not CHROMIUM:
            return [*rows, ("report: in a browser", "no Chromium", "")]
        with Browser(Path(folder, "browser")) as browser:
            return rows + _responses(browser, crowded)


def _responses(browser: Browser, page: Path) -> list[tuple[str, str, str]]:
    def timed(what: str, act: Callable[[], None], done: str, bound: int) -> tuple[str, str, str]:
        began = time.monotonic()
        act()
        browser.wait_for(done)
        browser.draw()
        figure = f"{1000 * (time.monotonic() - began):,.0f} ms"
        return f"report: the larger page, to {what}", figure, f"under {bound:,} ms"

    rows = [timed("load", lambda: browser.open(page), "!tools.hidden", 3000)]
    browser.click("#search")
    for what, text, count in (("search", "xid-79", "10,000"), ("search again", " gpu09", "1,000")):
        found = f"matches.textContent.startsWith('{count} of')"
        rows.append(timed(what, partial(browser.type, text), found, 500))
    rows.append(timed("open a node", lambda: browser.press("Enter"), "panel.open", 500))
    return rows
