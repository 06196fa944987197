venv=/usr/lib/gpuhealth
python=$venv/bin/python
prefix=/opt/gpuhealth
umask 022

# Without a running systemd, as in an image, there is nothing to start or stop.
tell_systemd() {
    if [ -d /run/systemd/system ]; then systemctl "$@" || true; fi
}

# Prints the distribution's own Python, which follows its upgrades, or else the newest that will do.
find_python() {
    for candidate in /usr/bin/python3 $(printf '%s\n' "$venv"/lib/python3.* | sort -rV); do
        candidate=/usr/bin/${candidate##*/}
        if "$candidate" -IS -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "gpuhealth: /usr/bin has no Python 3.9 or later; install one, and this package again" >&2
    return 1
}

# A hook may write bytecode meanwhile, and then its folder stays. That must not fail apt.
remove_bytecode() {
    find "$venv" -name __pycache__ -prune -exec rm -rf {} + || true
}

after_install() {
    found=$(find_python) || return
    mkdir -p "$venv/bin"
    ln -sfn "$found" "$python"
    remove_bytecode
    find "$venv" -type d -empty -delete || true # which rpm has left for the bytecode in them
    # On a read-only root, each hook would compile its modules again.
    version=$(basename "$(readlink -f "$found")")
    "$python" -I -m compileall -q "$venv/packages" "$venv/lib/$version" >/dev/null ||
        echo "gpuhealth: warning: some modules were not compiled, so hooks may be slow" >&2
    "$python" -I -m slurm_gpuhealth.setup.maintainer configure "$prefix" || return
    tell_systemd daemon-reload
    tell_systemd try-restart gpuhealth-agent.service gpuhealth-guard.service
}

before_removal() {
    tell_systemd stop 'gpuhealth-*'
    for unit in /usr/lib/systemd/system/gpuhealth-*; do
        systemctl --no-reload disable "${unit##*/}" 2>/dev/null || true
    done
    "$python" -I -m slurm_gpuhealth.setup.maintainer remove "$prefix" ||
        echo "gpuhealth: warning: remove what is left of $prefix and the metrics file by hand" >&2
    remove_bytecode
    rm -rf "${venv:?}/bin"
}

after_removal() {
    rm -rf "$venv"
    tell_systemd daemon-reload
}
