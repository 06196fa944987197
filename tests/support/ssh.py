"""A stand-in for ssh, which reaches stand-in nodes and no host."""

from tests.support.nvidia_smi import write_program


def stand_in_ssh(folder, monkeypatch, *machines):
    folder.mkdir()
    cases = "".join(
        f"{node.name}) echo Welcome; exec /usr/bin/env -i PATH=/usr/bin:/bin"
        f' {" ".join(f"{key}={value}" for key, value in node.env.items())} sh -c "$2";;\n'
        for node in machines
    )
    cases += '*) echo "ssh: no route to $1" >&2; exit 255;;'
    write_program(folder / "ssh", f"shift $(($# - 2)); case $1 in\n{cases}\nesac")
    monkeypatch.setenv("PATH", str(folder))  # no real ssh is within reach
