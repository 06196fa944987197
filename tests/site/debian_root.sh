#!/usr/bin/env bash
# usage: debian_root.sh SUITE DIR [PACKAGE...]
#
# Makes DIR a minimal Debian root that has these packages, as root. A root that is there is kept, and
# gets only what it lacks. No daemon starts, and no mount outlives this script.
# The mirror is $DEBIAN_MIRROR, or else the one in this machine's apt sources.
set -euo pipefail

fail() { echo "${0##*/}: $*" >&2; exit 2; }

(($# >= 2)) || fail "usage: ${0##*/} SUITE DIR [PACKAGE...]"
((EUID == 0)) || fail "run this as root"
suite=$1 root=$(realpath -m "$2")
shift 2
made=$root/etc/debian_root # holds the suite, once the root is whole

isolated() { unshare --mount --uts --ipc --pid --fork --kill-child "$@"; }

if [[ ! -e $made ]]; then
    [[ -z $(ls -A "$root" 2>/dev/null) ]] || fail "$root is neither empty nor a finished root; remove it"
    command -v debootstrap >/dev/null || fail "debootstrap is missing; apt-get install debootstrap"
    # shellcheck disable=SC2016
    mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}
    [[ $mirror ]] || fail "apt knows no Debian mirror; run apt-get update, or set DEBIAN_MIRROR"
    # All suites share sid's script, and an older debootstrap has no link to it for a newer suite.
    isolated debootstrap --variant=minbase "$suite" "$root" "$mirror" sid >/dev/null ||
        fail "debootstrap failed; see $root/debootstrap/debootstrap.log"
    printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d"
    chmod +x "$root/usr/sbin/policy-rc.d"
    echo force-unsafe-io >"$root/etc/dpkg/dpkg.cfg.d/unsafe-io"
    # The same mirror needs the same settings.
    apt-config dump Acquire::{http,https,Check-Date,Check-Valid-Until} >"$root/etc/apt/apt.conf.d/mirror"
    echo "$suite" >"$made"
fi
[[ $(<"$made") == "$suite" ]] || fail "$root is $(<"$made"), not $suite"

missing=()
for package; do
    grep -qsx "Package: $package" "$root/var/lib/dpkg/status" &&
        [[ $(chroot "$root" dpkg-query -Wf '${db:Status-Status}' "$package") == installed ]] ||
        missing+=("$package")
done
if ((${#missing[@]})); then
    cp --remove-destination /etc/resolv.conf "$root/etc/resolv.conf"
    # shellcheck disable=SC2016
    isolated chroot "$root" env LC_ALL=C.UTF-8 DEBIAN_FRONTEND=noninteractive sh -ec '
        mount -t proc -o ro proc /proc
        apt-get update -qq
        apt-get install -y -qq -o Dpkg::Use-Pty=0 --no-install-recommends "$@" >/dev/null
        apt-get clean' sh "${missing[@]}"
fi
