"""Read a saved kernel log as `gpuhealth classify` does."""

from slurm_gpuhealth.kernel.saved_log import SavedLog
from slurm_gpuhealth.util.logfile import read_blocks


def events_in_file(path):
    return SavedLog(read_blocks(path)).events()
