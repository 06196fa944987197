#!/usr/bin/env bash
# usage: run.sh COMMAND...
#
# Boots the site's root, and runs the command there in a copy of this checkout. The root has its own
# mounts, processes, host name, network and cgroups, and forgets every change when the command ends.
set -euo pipefail
cd "$(dirname "$0")/../.."
((EUID == 0)) || { echo "the site tests need root" >&2; exit 2; }
cache=$(realpath -m "${SITE_CACHE:-/var/cache/gpuhealth-site}")

if [[ ! ${SITE_UNSHARED-} ]]; then
    mkdir -p "$cache/scratch"
    flock "$cache" tests/site/build.sh "$cache/root"
    SITE_UNSHARED=1 exec unshare --mount --propagation private tests/site/run.sh "$@"
fi

scratch=$cache/scratch
mount -t tmpfs -o mode=755 scratch "$scratch"
root=$scratch/root
mkdir "$scratch"/{root,upper,work,unified,devices,freezer}
mount -t overlay -o "lowerdir=$cache/root,upperdir=$scratch/upper,workdir=$scratch/work" root "$root"
rm -rf "$root/srv/gpuhealth"
mkdir "$root/srv/gpuhealth"
git ls-files -z --cached --others --exclude-standard |
    tar -c --null --ignore-failed-read -T - | tar -x --no-same-owner -C "$root/srv/gpuhealth"
if [[ -d ../shared/data ]]; then
    mkdir -p "$root/srv/shared/data"
    mount --bind -o ro ../shared/data "$root/srv/shared/data"
fi

# systemd needs cgroup v2. Slurm gets v1, which needs no controller that the host must hand down.
# A new mount of v2 would reset the host's options, so the host's own is bound.
mount --bind "$(findmnt --first-only --noheadings --types cgroup2 --output TARGET)" "$scratch/unified"
own() { echo "$scratch/$1$(sed -n "s/^[0-9]*:${1/unified/}://p" /proc/self/cgroup)/gpuhealth-site-$$"; }
for controller in devices freezer; do
    mount -t cgroup -o "$controller" cgroup "$scratch/$controller"
done
unified=$(own unified) devices=$(own devices) freezer=$(own freezer)

# shellcheck disable=SC2317
end() {
    if [[ ${boot-} ]]; then
        kill -KILL "$boot" 2>/dev/null || true # and with it every process of the namespace
        wait "$boot" 2>/dev/null || true
    fi
    find "$freezer" -name freezer.state -exec sh -c 'echo THAWED >"$1"' sh {} \;
    for _ in {1..100}; do
        grep -qs 'populated 1' "$unified/cgroup.events" || break
        sleep 0.1
    done
    find "$unified" "$devices" "$freezer" -depth -type d -delete
}
trap end EXIT
mkdir "$unified" "$devices" "$freezer"
echo a >"$devices/devices.deny"
# null, zero, full, random, urandom, terminals, and the stand-in GPUs of production.py.
# Those are listed one by one, since Slurm could not deny one that a wildcard allows.
for device in 1:{3,5,7,8,9} 5:{0,2} '136:*' 60:{0..3}; do
    echo "c $device rwm" >"$devices/devices.allow"
done

join() { for group; do echo "$BASHPID" >"$group/cgroup.procs"; done; }
restricted=(setpriv --bounding-set '-sys_boot,-sys_module,-sys_rawio,-sys_time,-syslog,-wake_alarm'
    env -i PATH=/opt/venv/bin:/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8 container=gpuhealth-site)

(
    join "$unified" "$devices" "$freezer"
    exec setpriv --pdeathsig KILL unshare --mount --uts --ipc --net --cgroup --pid --fork --kill-child \
        "${restricted[@]}" tests/site/boot.sh "$root"
) </dev/null >"$scratch/boot.log" 2>&1 &
boot=$!

for _ in {1..600}; do
    init=$(pgrep -P "$boot") && [[ -e /proc/$init/root/run/booted ]] && break
    [[ -d /proc/$boot ]] || break
    sleep 0.1
done
[[ -e /proc/$init/root/run/booted ]] || { cat "$scratch/boot.log"; echo "the site did not boot"; exit 2; } >&2

(
    join "$unified/init.scope" "$devices" "$freezer"
    exec nsenter --target "$init" --mount --uts --ipc --net --cgroup --pid --root \
        --wd="/proc/$init/root/srv/gpuhealth" "${restricted[@]}" \
        TERM="${TERM-dumb}" AGENT="${AGENT-}" SLURM_CONF=/dev/null \
        systemd-run --quiet --scope --unit=tests --slice=user.slice --expand-environment=no -- "$@"
)
