#!/usr/bin/env bash
# usage: build.sh DIR
#
# Makes DIR a Debian root with Slurm 26.05, and a venv with pyslurm that runs /srv/gpuhealth.
# What is there already is kept.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$1

tests/site/debian_root.sh forky "$root" gcc make libc6-dev git procps iproute2 \
    munge slurmctld slurmd slurm-client libslurm-dev slurmdbd slurm-wlm-mysql-plugin mariadb-server \
    systemd dbus openssh-server openssh-client python3-dev python3-venv ca-certificates

project=$root/srv/gpuhealth
cmp -s pyproject.toml "$root/opt/venv/pyproject.toml" && exit
rm -rf "$project"
mkdir -p "$project"
cp -r pyproject.toml README.md slurm_gpuhealth prolog epilog etc "$project"
cp --remove-destination /etc/resolv.conf "$root/etc"
[[ ! -r /etc/ssl/certs/ca-certificates.crt ]] || cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs"
[[ ! -r /etc/pip.conf ]] || cp /etc/pip.conf "$root/etc"

# PyPI has no pyslurm for a Slurm that Debian has. 25.11 works on 26.05, given the names that Slurm
# has dropped since. Its build takes the release from the first line here; the compiler skips that.
mkdir -p "$root/opt/include/slurm"
cat >"$root/opt/include/slurm/slurm_version.h" <<'END'
#if 0
#define SLURM_VERSION_NUMBER 0x190b00
#endif
#include_next <slurm/slurm_version.h>
END
flags='-O0 -w -fpermissive -DSLURM_BACKWARD_COMPAT -Dslurm_free_ctl_conf=slurm_free_conf'
flags+=' -DESLURM_ERROR_ON_DESC_TO_RECORD_COPY=2007'

# shellcheck disable=SC2016
unshare --mount --uts --ipc --pid --fork --kill-child chroot "$root" env -u TMPDIR -u PIP_FIND_LINKS \
    PATH=/usr/sbin:/usr/bin LC_ALL=C.UTF-8 PIP_CERT=/etc/ssl/certs/ca-certificates.crt \
    flags="$flags" sh -ec '
    mount -t proc -o ro proc /proc
    dpkg-query -Wf "\${Version}" slurmd | grep -q "^26\.05\." ||
        { echo "Debian has moved on from Slurm 26.05; choose a pyslurm in tests/site/build.sh" >&2; exit 2; }
    python3 -m venv /opt/venv
    /opt/venv/bin/pip install --quiet --editable "/srv/gpuhealth[dev]"
    CFLAGS=$flags SLURM_INCLUDE_DIR=/opt/include SLURM_LIB_DIR=/usr/lib/$(gcc -dumpmachine) \
        /opt/venv/bin/pip install --quiet pyslurm==25.11.2'
cp pyproject.toml "$root/opt/venv"
