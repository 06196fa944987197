gpuhealth_is_compute: "{{ gpuhealth_node_type == 'compute' }}"
gpuhealth_has_webhook: "{{ gpuhealth_is_compute | bool and gpuhealth_webhook | length > 0 }}"
gpuhealth_webhook_file: /etc/slurm/gpuhealth.webhook
gpuhealth_package_copy: /var/cache/slurm-gpuhealth{{ gpuhealth_package | splitext | last }}
gpuhealth_all_units:
  - gpuhealth-clock-cap.service
  - gpuhealth-guard.service
  - gpuhealth-agent.service
  - gpuhealth-periodic.timer
