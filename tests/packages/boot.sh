#!/bin/sh
# usage: boot.sh ROOT SCRATCH SHARED
#
# Starts systemd as pid 1 of new namespaces, on a throwaway copy of ROOT. There is no network, and the
# kernel's settings are read-only. SHARED has the same path inside.
set -eu
root=$2/root
mount -t tmpfs tmpfs "$2"
mkdir "$2/upper" "$2/work" "$root"
mount -t overlay -o "lowerdir=$1,upperdir=$2/upper,workdir=$2/work" overlay "$root"
cd "$root"
mkdir -p ".$3"
mount --bind "$3" ".$3"
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 tmpfs dev
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev
mkdir dev/pts
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
hostname n1
echo n1 >etc/hostname
echo '127.0.0.1 localhost n1' >etc/hosts
rm -f etc/systemd/system/timers.target.wants/* # such as the one that takes apt's lock
ip link set lo up
ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, getaddrinfo gives Slurm no address
mkdir .old
pivot_root . .old
umount -l /.old
exec setpriv --bounding-set -sys_time,-sys_module,-sys_boot,-sys_rawio,-syslog,-mknod,-audit_control \
    env -i container=gpuhealth-test /lib/systemd/systemd --unit=basic.target
