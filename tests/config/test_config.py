import pytest
from ClusterShell.NodeSet import NodeSet
from hypothesis import given
from hypothesis import strategies as st

from slurm_gpuhealth.checks.catalogue import all_checks, check_names
from slurm_gpuhealth.config.nodes import matches
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.node.context import load_settings
from slurm_gpuhealth.slurm.hostlist import expand

MIXED = """
[checks]
persistence = "off"
xid-94 = "fail"
[nodes."gpu[001-480],test*".checks]
pcie-width = "warn"
[nodes.gpu007]
policy.mode = "observe"
"""


@pytest.fixture
def load(tmp_path):
    def loaded(text, node="n1", encoding="utf-8"):
        (tmp_path / "site.toml").write_bytes(text.encode(encoding))
        return load_settings(str(tmp_path / "site.toml"), node)

    return loaded


def test_sections_that_match_the_node_are_laid_over_the_rest(load):
    assert load(MIXED, "gpu481").checks == {"persistence": "off", "xid-94": "fail"}
    assert load(MIXED, "test3").checks["pcie-width"] == "warn"
    config = load(MIXED, "gpu007")
    assert (len(config.checks), config.observing, config.limits.probe_seconds) == (3, True, 30)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(load, encoding):
    assert load(MIXED.replace("\n", "\r\n"), "gpu007", encoding) == load(MIXED, "gpu007")


def test_a_paste_from_a_web_page(load):
    assert load("```toml" + MIXED.replace(" = ", "\xa0=\xa0") + "```\n") == load(MIXED)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "[limits]\nprobe_second = 3",
            "limits.probe_second: unknown key; did you mean limits.probe_seconds?",
        ),
        ("[polcy]", "did you mean policy?"),
        ('policy.enforce = ["remap-pendng"]', "policy.enforce: remap-pendng: unknown check; did"),
        ('policy.enforce = "xid-79"', "policy.enforce: expected a list"),
        ('mode = "observe"', "did you mean policy.mode?"),
        ('node = "n2"', "node: unknown key"),
        ('[limits]\nprobe_seconds = "30"', "limits.probe_seconds: expected a number, found '30'"),
        ("[limits]\nprobe_seconds = true", "expected a number"),
        ("[limits]\nprobe_seconds = 0", "expected more than 0"),
        ("[limits]\nprobe_seconds = nan", "out of range"),
        ('[policy]\nmode = "observ"', "expected one of 'enforce', 'observe'"),
        ("[dcgm]\nsuspected = true", "expected one of 0, 1"),
        ("policy = 1", "policy: expected a table"),
        ('[checks]\npcie-widht = "off"', "did you mean pcie-width?"),
        ("[rates.ecc-rate]\nwarm = 1", "did you mean rates.ecc-rate.warn?"),
        ("[rates.ecc]\nwarn = 1", "did you mean ecc-rate?"),
        ('[paths]\nstate = "state"', "expected an absolute path"),
        ('[nodes.other.policy]\nmod = "x"', 'nodes."other".policy.mod: unknown key'),
        ('[nodes."gpu[1-".policy]', "not a node set"),
        ("nodes = 3", "nodes: expected sections"),
        ('notify.webhook_file = "https://x"', "expected the absolute path of a file"),
        ('notify = {webhook = "https://x", webhook_file = "/x"}', "notify.webhook is set too"),
        ("policy.admin_comment = true", "needs paths.fleet"),
        ("[paths", "not valid TOML"),
    ],
)
def test_a_bad_file_names_itself_and_the_cause(load, text, cause):
    with pytest.raises(GpuHealthError, match=r"site\.toml: ") as error:
        load(text)
    assert cause in str(error.value)


def test_the_settings_shown_can_be_read_back_and_hide_the_secret(machine, load):
    machine.configure(checks={"acs": "off"}, rates={"ecc-rate": {"warn": 5}})
    shown = load(machine.cli("config").stdout)
    assert shown._replace(file=None) == load(machine.config_file.read_text())._replace(file=None)
    machine.configure(
        notify={"webhook": "https://me:secret@127.0.0.1/secret", "command": ["mail", "secret"]}
    )
    for output in (machine.cli("config").stdout, machine.cli("config", "--json").stdout):
        assert "(hidden)" in output and "secret" not in output


def test_every_name_that_a_config_may_use_is_explained():
    names = [entry.name for entry in all_checks(Config())]
    assert sorted(names) == sorted(check_names())
    assert all(entry.meaning and entry.action for entry in all_checks(Config()))


@given(
    st.sets(st.integers(0, 120), min_size=1),
    st.integers(0, 120),
    st.integers(1, 3),
    st.integers(1, 3),
)
def test_a_pattern_agrees_with_clustershell(numbers, number, width, own_width):
    nodes = NodeSet.fromlist([f"r{each % 3}n{each:0{width}}" for each in numbers])
    name = f"r{number % 3}n{number:0{own_width}}"
    assert matches(str(nodes), name) == (name in nodes)


@pytest.mark.parametrize(
    "pattern",
    ["n[1-8]!n3", "n[1-8]!n[2-6],n4", "n[1-8]&n[5-12]", "n[1-5]^n[4-9]", "n[1-9/3]", "n1 n[3, 5]"],
)
def test_a_node_set_means_the_same_as_on_the_command_line(pattern):
    names = [f"n{number}" for number in range(14)]
    assert tuple(name for name in names if matches(pattern, name)) == expand(pattern)
