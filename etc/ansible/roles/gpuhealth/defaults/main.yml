# A deb or rpm on the control host. Empty takes slurm-gpuhealth from the node's own repositories.
gpuhealth_package: ""

# A login node gets the commands, the config and the plugin, but no unit and no secret.
gpuhealth_node_type: "{{ 'compute' if 'compute' in group_names or 'login' not in group_names else 'login' }}"

# "observe" records what would be done, and drains nothing. Set "enforce" once you trust it.
gpuhealth_mode: observe

# The rest of /etc/slurm/gpuhealth.toml, which every user can read. For example:
#   paths: {fleet: /shared/gpuhealth}
#   nodes: {"gpu[001-008]": {policy: {mode: enforce}}}
gpuhealth_config: {}

# The webhook's address. It goes into a file that only root can read; keep it in a vault.
gpuhealth_webhook: ""

# These are enabled and started, and our other units are stopped. There are also
# gpuhealth-guard.service and gpuhealth-clock-cap.service.
gpuhealth_units:
  - gpuhealth-agent.service
  - gpuhealth-periodic.timer

# Build the SPANK plugin. The node must have a C compiler and Slurm's headers.
gpuhealth_spank: false
