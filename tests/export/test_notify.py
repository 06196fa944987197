import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_gpuhealth.export import notify
from slurm_gpuhealth.export.notify import (
    deliver_notifications,
)
from slurm_gpuhealth.export.sinks import chat_message
from slurm_gpuhealth.model.clock import DAY, HOUR
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.state import queue
from slurm_gpuhealth.state.queue import (
    Notification,
    notification_queues,
    notification_text,
    queue_notification,
)
from tests.support.local_node import context_of, script
from tests.support.machine import wait_for
from tests.support.webhook import SECRET, Webhook

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def webhook(machine, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(notify, "QUICK_RETRY_SECONDS", (0, 0))
    with Webhook() as server:
        machine.configure(notify={"webhook": server.address})
        yield server


@pytest.fixture
def jump(monkeypatch):
    """Moves the wall clock by so many seconds."""
    real, offset = time.time, []
    monkeypatch.setattr(time, "time", lambda: real() + sum(offset))
    return offset.append


def enqueue(machine, *messages):
    context = context_of(machine)
    for message in messages:
        queue_notification(
            context.state, context.config, context.event("action", "silence", str(message))
        )
    return context


def received(webhook):
    return [text.split()[1] for text in webhook.texts]


@pytest.mark.parametrize(
    ("name", "message", "line"),
    [
        ("drain", "gpuhealth: xid-79 GPU2 gone; reboot", "n1 drained: xid-79 GPU2 gone; reboot"),
        ("resume", "back in service", "n1: back in service (GPU2). Nothing to do."),
        ("new-kind", "a\nb", r"n1: a\nb (GPU2)"),
    ],
)
def test_one_line(name, message, line):
    assert notification_text("n1", Event(0, "action", name, message, gpu=2)) == line


@given(st.lists(st.sampled_from(["<!channel>", "@here", "<@U1>", "https://x.test", "[a](b)", "&"])))
def test_text_can_neither_mention_nor_link(parts):
    text = chat_message(Notification("1", 0, "n1", "drain", "".join(parts)), 0)["text"]
    assert not any(mark in text for mark in ("<", ">", "@h", "@U", "://", "](", "&&"))


def test_a_command_of_an_admins_reaches_the_webhook_once(machine, webhook):
    assert machine.cli("silence", "pcie-width", "--for", "1h", "--why", "<!here>").returncode == 0
    wait_for(lambda: webhook.texts)
    machine.hook("periodic")
    assert len(webhook.texts) == 1
    assert "pcie-width" in webhook.texts[0]
    assert "<" not in webhook.texts[0]


def test_the_command_gets_json_and_variables_though_the_webhook_is_down(machine, webhook, tmp_path):
    webhook.status = 500
    hook = script(tmp_path / "hook", 'cat >> "$1"; env | grep ^GPUHEALTH_ > "$1.env"')
    machine.configure(notify={"command": [hook, tmp_path / "got"]})
    context = context_of(machine)
    queue_notification(
        context.state,
        context.config,
        context.event("action", "drain", "$(false) GPU2", 2, gpu_uuid="GPU-a"),
    )
    deliver_notifications(context)
    deliver_notifications(context)
    got = json.loads((tmp_path / "got").read_text())
    assert got.pop("id") and got.pop("time")
    text = "n1 drained: $(false) GPU2"
    same = {"version": 1, "node": "n1", "event": "drain", "gpu": 2, "gpu_uuid": "GPU-a"}
    assert got == {**same, "text": text, "job": None}
    variables = set((tmp_path / "got.env").read_text().splitlines())
    assert {"GPUHEALTH_EVENT=drain", "GPUHEALTH_GPU=2", f"GPUHEALTH_TEXT={text}"} <= variables


def test_one_failure_is_retried_at_once(machine, webhook):
    webhook.status = lambda text: 503 if len(webhook.requests) == 1 else 200
    deliver_notifications(enqueue(machine, "a", "b"))
    assert received(webhook) == ["a", "b"]


def test_a_webhook_dead_for_days_loses_nothing(machine, webhook, jump):
    webhook.status = 404
    for day in range(5):
        context = enqueue(machine, day)
        for _ in range(4):
            deliver_notifications(context)
            jump(6 * HOUR)
    webhook.status = 200
    deliver_notifications(context)
    assert received(webhook) == list("01234")
    assert all("(at 2" in text for text in webhook.texts)


def test_it_backs_off_and_a_clock_set_back_stalls_nothing(machine, webhook, jump):
    webhook.status = 500
    context = enqueue(machine, "a")
    for _ in range(20):
        deliver_notifications(context)
    assert len(webhook.requests) == 5
    jump(-DAY)
    webhook.status = 200
    deliver_notifications(enqueue(machine, "b"))
    assert received(webhook) == ["a", "b"]


def test_a_pause_that_the_server_asks_for_is_kept(machine, webhook, jump):
    webhook.status, webhook.headers = 429, {"Retry-After": "120"}
    context = enqueue(machine, "a")
    deliver_notifications(context)
    webhook.status = 200
    deliver_notifications(context)
    assert len(webhook.requests) == 1
    jump(121)
    deliver_notifications(context)
    assert received(webhook) == ["a"]


def test_a_notification_that_is_always_refused_does_not_block_the_rest(
    machine, webhook, jump, capfd
):
    webhook.status = lambda text: 400 if "bad" in text else 200
    context = enqueue(machine, "bad", "b", "c")
    for _ in range(12):
        deliver_notifications(context)
        jump(HOUR)
    assert received(webhook) == ["b", "c"]
    assert "but not: n1: bad" in capfd.readouterr().err


def test_a_redirect_is_no_delivery(machine, webhook):
    webhook.status, webhook.headers = 302, {"Location": "/login"}
    context = enqueue(machine, "a")
    deliver_notifications(context)
    assert len(notification_queues(context.state, context.config.notify)[0]) == 1


def test_a_login_in_the_address_is_sent_as_one(machine, webhook):
    machine.configure(notify={"webhook": webhook.address.replace("//", "//me:p%40ss@")})
    deliver_notifications(enqueue(machine, "a"))
    assert webhook.requests[0]["Authorization"] == "Basic bWU6cEBzcw=="


def test_processes_that_deliver_at_once_send_each_notification_once(machine, webhook):
    webhook.delay = 0.05
    enqueue(machine, *range(20))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(machine.hook, ["publish"] * 3))
    assert received(webhook) == list(map(str, range(20)))


def test_silent_sinks_are_given_up_on(machine, webhook, monkeypatch, capfd):
    monkeypatch.setattr(notify, "TRY_SECONDS", 0.2)
    monkeypatch.setattr(notify, "RUN_SECONDS", 0.1)
    webhook.delay = 5
    machine.configure(notify={"command": ["sleep", "600"]})
    context = enqueue(machine, "a")
    deliver_notifications(context)
    assert capfd.readouterr().err.count("(no answer in time); 1 notification kept") == 2


@pytest.mark.parametrize("flaw", ["refused", "closed", "space", "tls"])
def test_the_address_shows_nowhere(machine, webhook, tmp_path, capfd, flaw):
    with Webhook() as closed:
        webhook.status = 403
    address = {
        "refused": webhook.address,
        "closed": closed.address,
        "space": f"{webhook.address} x",
        "tls": webhook.address.replace("http", "https"),
    }[flaw]
    hook = script(tmp_path / "hook", 'echo "cannot reach $1" >&2; exit 1')
    machine.configure(notify={"webhook": address, "command": [hook, address]})
    deliver_notifications(enqueue(machine, "a"))
    logged = capfd.readouterr().err
    assert "the webhook failed" in logged
    assert "cannot reach (hidden)" in logged
    stored = "".join(path.read_text() for path in machine.state.rglob("*.json"))
    assert not any(part in logged + stored for part in (SECRET, "127.0.0.1"))


@pytest.fixture
def secret(machine, webhook):
    path = machine.root / "webhook"
    machine.configure(notify={"webhook": "", "webhook_file": path})
    return path


@pytest.mark.parametrize(
    ("form", "encoding"),
    [("{}", "ascii"), ("# ours\r\n\r\n {} \r\n", "utf-16"), ('webhook = "{}"\n', "utf-8-sig")],
)
def test_the_address_can_have_a_file_of_its_own(machine, webhook, secret, form, encoding):
    secret.write_text(form.format(webhook.address), encoding)
    machine.cli("silence", "pcie-width", "--for", "1h", "--why", "a")
    assert "pcie-width" in wait_for(lambda: webhook.texts)[0]
    assert SECRET not in "".join(path.read_text() for path in machine.state.rglob("*.json"))


@pytest.mark.parametrize("text", [None, "", "{0}\n{0}", "{} x", "x{}"])
def test_a_bad_file_is_named_and_loses_nothing(machine, webhook, secret, capfd, text):
    if text is not None:
        secret.write_text(text.format(webhook.address))
    context = enqueue(machine, "a")
    deliver_notifications(context)
    logged = capfd.readouterr().err
    assert f"the webhook failed ({secret}: " in logged
    assert SECRET not in logged
    secret.write_text(webhook.address)
    deliver_notifications(context)
    assert received(webhook) == ["a"]


def test_a_full_queue_drops_the_oldest(machine, webhook, monkeypatch, capfd):
    monkeypatch.setattr(queue, "MAX_NOTIFICATIONS", 3)
    deliver_notifications(enqueue(machine, *"abcde"))
    assert received(webhook) == list("cde")
    assert "the oldest is dropped" in capfd.readouterr().err


def test_a_damaged_notification_is_set_aside(machine, webhook):
    context = enqueue(machine, "a", "b")
    min((machine.state / "outbox/webhook").iterdir()).write_text("{")
    deliver_notifications(context)
    assert received(webhook) == ["b"]
    assert len(notification_queues(context.state, context.config.notify)[0]) == 0


def test_without_a_place_to_queue_it_goes_to_the_log(machine, webhook, capfd):
    machine.state.write_text("")
    deliver_notifications(enqueue(machine, "news"))
    assert "n1: news" in capfd.readouterr().err
