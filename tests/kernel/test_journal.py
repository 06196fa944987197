import json

import pytest

from slurm_gpuhealth.kernel.boots import BOOT, split_boots
from slurm_gpuhealth.kernel.saved_log import SavedLog
from slurm_gpuhealth.util.logfile import blocks_of
from tests.support.kernel_lines import FELL_OFF, JOURNAL_FORMS, journal_entry, xid
from tests.support.saved_logs import events_in_file


def saved(text, size=5000):
    lines, blocks = text.encode().splitlines(keepends=True), [b""]
    for line in lines:
        blocks += [b""] * (len(blocks[-1]) > size)
        blocks[-1] += line
    return SavedLog(iter(blocks))


@pytest.fixture(params=JOURNAL_FORMS)
def journal(request):
    return lambda *entries: saved("".join(map(JOURNAL_FORMS[request.param], entries)))


def test_each_form_gives_the_events_and_their_time_across_blocks(journal):
    events = journal(*[journal_entry(xid(79))] * 99, journal_entry(xid(48))).events()
    assert [(event.check, event.repeats) for event in events] == [("xid-79", 99), ("xid-48", 1)]
    assert events[0].time == 1772532847 and events[0].line == xid(79)


@pytest.mark.parametrize("form", ["json", "verbose"])
def test_a_message_of_several_lines_is_one_record(form):
    forged = f"process 'a\n[ 1.000000] {xid(48)}\n_TRANSPORT=kernel\n{xid(48)}"
    text = "".join(JOURNAL_FORMS[form](journal_entry(message)) for message in (FELL_OFF, forged))
    assert [event.check for event in saved(text).events()] == ["off-bus"]


@pytest.mark.parametrize("size", [200, 256, 266, 269, 321, 1000])
@pytest.mark.parametrize("after", [b"", b"_HOSTNAME=n1\n"])
def test_the_export_form_gives_a_message_of_several_lines_after_its_length(tmp_path, size, after):
    head = (JOURNAL_FORMS["export"](journal_entry("")) * 2).encode().removesuffix(b"=\n\n")
    value = size.to_bytes(8, "little") + FELL_OFF.encode().ljust(size)
    (tmp_path / "log").write_bytes(head + b"\n" + value + b"\n" + after + b"\n")
    assert [event.check for event in events_in_file(str(tmp_path / "log"))] == ["off-bus"]


def exported(entry):
    def field(name, value):
        counted = b"\n" + len(value).to_bytes(8, "little")
        return name + (b"=" if value.decode().isprintable() else counted) + value + b"\n"

    return b"".join(field(name.encode(), value.encode()) for name, value in entry.items()) + b"\n"


WHOLE_ENTRY = JOURNAL_FORMS["export"](journal_entry(xid(48)))


@pytest.mark.parametrize("write", [exported, lambda e: JOURNAL_FORMS["verbose"](e).encode()])
@pytest.mark.parametrize("name", ["MESSAGE", "A"])
@pytest.mark.parametrize(
    "text",
    [
        f"a\n_TRANSPORT=kernel\nMESSAGE={xid(48)}",
        f"a\n\n{WHOLE_ENTRY}",
        "a\n" + JOURNAL_FORMS["verbose"](journal_entry(xid(48))),
        "[s=1]",
        "a" * 200_000,
    ],
    ids=["fields", "export", "verbose", "cursor", "long"],
)
def test_a_users_text_cannot_pass_for_fields_of_the_journal(write, name, text):
    user = journal_entry(xid(48))
    del user["_TRANSPORT"]
    user = {**user, name: text, "_TRANSPORT": "journal"}
    data = b"".join(map(write, (journal_entry(FELL_OFF), user, journal_entry(xid(79)))))
    events = SavedLog(blocks_of(iter([data]))).events()
    assert [event.check for event in events] == ["off-bus", "xid-79"]


def test_a_counted_value_may_be_cut_anywhere_and_hold_carriage_returns():
    user = journal_entry("a\r" + WHOLE_ENTRY.replace("\n", "\r"), _TRANSPORT="journal")
    data = b"".join(map(exported, (journal_entry("up"), user, journal_entry(FELL_OFF))))
    for cut in range(300, len(data), 3):
        events = SavedLog(blocks_of(iter([data[:cut], data[cut:]]))).events()
        assert [event.check for event in events] == ["off-bus"], cut


@pytest.mark.parametrize("fields", [{"_TRANSPORT": "syslog"}, {"SYSLOG_FACILITY": "1"}])
def test_a_program_cannot_pass_for_the_kernel(journal, fields):
    log = journal(journal_entry(xid(79), **fields))
    assert (log.events(), log.has_records, log.foreign) == ([], False, False)


def test_a_message_as_bytes_and_a_torn_last_entry():
    whole = json.dumps(journal_entry(list(xid(79).encode() + b"\xff")))
    assert [event.code for event in saved(f"$ journalctl\n{whole}\n{whole[:99]}").events()] == [79]


def test_a_single_entry(journal):
    assert [event.code for event in journal(journal_entry(xid(79))).events()] == [79]


def test_blanks_at_line_ends():
    text = JOURNAL_FORMS["verbose"](journal_entry(xid(79))).replace("\n", "  \n")
    assert [event.code for event in saved(text).events()] == [79]


def test_a_new_boot_id_begins_a_boot(journal):
    log = journal(journal_entry(xid(79)), journal_entry(xid(13), _BOOT_ID="b" * 32))
    last, (earlier,) = split_boots(log, BOOT)
    assert (earlier.events()[0].code, [event.code for event in last.events()]) == (79, [13])
