import pytest
from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet
from hypothesis import given
from hypothesis import strategies as st

from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.slurm.hostlist import expand, fold


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", ""),
        ("n1", "n1"),
        ("gpu[08-10],login", "gpu08 gpu09 gpu10 login"),
        ("r[1-2]n[1,3].x", "r1n1.x r1n3.x r2n1.x r2n3.x"),
        (" n2, n1\r\nn2,", "n1 n2"),
        ("n[1-4]!n[2-3]", "n1 n4"),
        ("n1[8-11]", "n18 n19 n110 n111"),
    ],
)
def test_expands(text, names):
    assert expand(text) == tuple(names.split())


@pytest.mark.parametrize(
    "text", ["n[1-", "n]", "n[3-1]", "n[a]", "n[]", "@all", "n*", "n\x1b", "!"]
)
def test_refuses_what_is_no_list(text):
    with pytest.raises(GpuHealthError, match="not a list of nodes") as caught:
        expand(text)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    "text", ["n[0-100000]", "n[1-999999999999999]", "a[1-999]b[1-999]", "a[1-60000],b[1-60000]"]
)
def test_refuses_too_many(text):
    with pytest.raises(GpuHealthError, match="100,000"):
        expand(text)


def test_folds():
    assert fold(["gpu002", "gpu001", "login", "gpu003", "gpu001"]) == "gpu[001-003],login"
    assert fold([]) == ""
    assert fold(["n1", "n[1-999999999]\n"]) == "n1,n[1-999999999]\\n"


@given(st.sets(st.from_regex(r"[ab][0-9]{0,3}(-c[0-9]{1,2})?", fullmatch=True), max_size=30))
def test_folding_loses_nothing(names):
    assert sorted(expand(fold(names))) == sorted(names)


@given(st.text("n01[]-,!&^/", max_size=12))
def test_junk_is_refused_or_gives_plain_names(text):
    try:
        names = expand(text)
    except GpuHealthError:
        return
    assert not set("".join(names)) & set("[],!&^/")


@given(st.sets(st.from_regex(r"(n|r[12]n)?0?(8|9|10|11|99|100)(-ib)?|head", fullmatch=True)))
def test_runs_fold_as_single_names_do(names):
    assert fold(names) == str(NodeSet.fromlist(names, resolver=RESOLVER_NOGROUP))
