"""The config file: where it is, and the settings that it gives one node."""

import os
from typing import Optional

from slurm_gpuhealth.config.schema import Config, KnownNames
from slurm_gpuhealth.model.errors import GpuHealthError

DEFAULT_FILE = "/etc/slurm/gpuhealth.toml"
FILE_VARIABLE = "GPUHEALTH_CONFIG"


def config_file(given: Optional[str] = None) -> Optional[str]:
    """Return the config file's path. A named file must exist; the default one need not."""
    named = given or os.environ.get(FILE_VARIABLE)
    return named or (DEFAULT_FILE if os.path.lexists(DEFAULT_FILE) else None)


def load_config(file: Optional[str], node: str, known: KnownNames) -> Config:
    if file is None:
        return Config(node=node)
    from slurm_gpuhealth.util.textfile import read_text

    if os.path.isfile(file) and not os.access(file, os.R_OK):
        fix = "an admin can put its secret in notify.webhook_file, and let users read the rest"
        raise GpuHealthError(f"{file}: Permission denied; {fix}")
    text = read_text(file)
    require_trusted(file)
    return config_from_text(text, file, node, known)


def config_from_text(text: str, file: str, node: str, known: KnownNames) -> Config:
    from slurm_gpuhealth.config.parse import parse_config

    return parse_config(text, file, node, known)._replace(node=node, file=os.path.abspath(file))


def require_trusted(file: str) -> None:
    # It names programs that root runs. Devices such as /dev/null are open to all, and harmless.
    if os.geteuid() == 0 and os.path.isfile(file) and os.stat(file).st_mode & 0o002:
        raise GpuHealthError(f"{file}: any user may write it, so root will not use it; chmod o-w")
