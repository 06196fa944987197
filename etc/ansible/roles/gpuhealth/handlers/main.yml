# The hooks and the agent see a new config by themselves.
- name: Restart the guard
  ansible.builtin.command: systemctl try-restart gpuhealth-guard.service
  changed_when: true

- name: Restart the agent and the guard
  ansible.builtin.command: systemctl try-restart gpuhealth-agent.service gpuhealth-guard.service
  changed_when: true
