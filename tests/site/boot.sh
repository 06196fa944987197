#!/usr/bin/env bash
# usage: boot.sh ROOT
#
# Becomes the root's systemd. run.sh starts this as pid 1 of new namespaces.
set -euo pipefail
(($$ == 1)) || { echo "only run.sh may run this" >&2; exit 2; }
cd "$1"

mount -t proc proc proc
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
for path in proc/{sys,sysrq-trigger,irq,bus}; do
    [[ ! -e $path ]] || mount --bind -o ro "$path" "$path"
done
mount -t tmpfs -o mode=755 run run
mount -t tmpfs -o mode=755 dev dev
cp -a /dev/{null,zero,full,random,urandom,tty} dev
mkdir dev/{pts,shm} run/cgroup{,/devices,/freezer}
mount -t devpts -o newinstance,ptmxmode=666,gid=5 devpts dev/pts
ln -s pts/ptmx dev/ptmx
for controller in devices freezer; do
    mount -t cgroup -o "$controller" cgroup "run/cgroup/$controller"
done
pivot_root . mnt
hash -r
umount --lazy /mnt
mount --make-rshared /

ip link set lo up
ip address add 127.0.0.2/32 dev lo # or getaddrinfo takes the host for one without IPv4
hostname site
echo site >/etc/hostname
echo '127.0.0.1 localhost site' >/etc/hosts
: >/etc/resolv.conf

# Nothing of a real boot may run. The tests start Slurm and sshd themselves.
units=/etc/systemd/system
rm -r "$units"/*.wants /usr/lib/systemd/system-generators
for unit in /usr/lib/systemd/system/{{sysinit,multi-user,sockets,timers,local-fs}.target.wants/*,*udev*,*modules*,modprobe@.service,*getty*}; do
    case ${unit##*/} in
    *'*'* | *.d | *.wants | dbus.* | systemd-journald* | systemd-tmpfiles-setup.service) ;;
    *) ln -sf /dev/null "$units/${unit##*/}" ;;
    esac
done
ln -sf /dev/null "$units/systemd-journald-audit.socket"
ln -sf /dev/null "$units/systemd-remount-fs.service"
printf '[Journal]\nReadKMsg=no\nAudit=\nRateLimitBurst=0\n' >/etc/systemd/journald.conf
printf '[mariadbd]\ninnodb_snapshot_isolation=OFF\n' >/etc/mysql/conf.d/slurm.cnf # or slurmdbd may die
cat >"$units/booted.service" <<'END'
[Unit]
Wants=multi-user.target
Requires=mariadb.service
After=multi-user.target mariadb.service

[Service]
ExecStart=touch /run/booted
END
exec /usr/lib/systemd/systemd --unit=booted.service
