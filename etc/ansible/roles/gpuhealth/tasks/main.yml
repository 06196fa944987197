- name: Check the variables
  ansible.builtin.assert:
    that: item.holds | bool
    fail_msg: "{{ item.problem }}"
    quiet: true
  loop:
    - holds: "{{ gpuhealth_node_type in ['compute', 'login'] }}"
      problem: gpuhealth_node_type must be compute or login
    - holds: "{{ gpuhealth_package == '' or gpuhealth_package.endswith(('.deb', '.rpm')) }}"
      problem: gpuhealth_package must be a .deb or .rpm file, or empty
    - holds: "{{ gpuhealth_units | difference(gpuhealth_all_units) | length == 0 }}"
      problem: gpuhealth_units may hold only {{ gpuhealth_all_units | join(', ') }}
    - holds: "{{ 'mode' not in gpuhealth_config.get('policy', {}) }}"
      problem: set gpuhealth_mode, not policy.mode in gpuhealth_config
    - holds: "{{ '\"webhook\":' not in gpuhealth_config | to_json }}"
      problem: every user can read gpuhealth_config, so set gpuhealth_webhook for the address
  loop_control:
    label: "{{ item.problem }}"

- name: Install from the node's repositories
  ansible.builtin.package:
    name: slurm-gpuhealth
  when: gpuhealth_package == ""

- name: Copy the package
  ansible.builtin.copy:
    src: "{{ gpuhealth_package }}"
    dest: "{{ gpuhealth_package_copy }}"
    owner: root
    mode: "0644"
  when: gpuhealth_package != ""

- name: Install the deb
  ansible.builtin.apt:
    deb: "{{ gpuhealth_package_copy }}"
  when: gpuhealth_package.endswith(".deb")

- name: Install the rpm
  ansible.builtin.dnf:
    name: "{{ gpuhealth_package_copy }}"
    disable_gpg_check: true  # make rpm does not sign it
  when: gpuhealth_package.endswith(".rpm")

- name: Make the config's folder, which a configless node may lack
  ansible.builtin.file:
    path: /etc/slurm
    state: directory
    mode: a+rx

- name: Write the webhook's address
  ansible.builtin.copy:
    content: "{{ gpuhealth_webhook }}\n"
    dest: "{{ gpuhealth_webhook_file }}"
    owner: root
    mode: "0600"
  no_log: true
  diff: false
  when: gpuhealth_has_webhook | bool

# Before any unit starts, so that the first check is in the right mode.
- name: Write the config
  ansible.builtin.template:
    src: gpuhealth.toml.j2
    dest: /etc/slurm/gpuhealth.toml
    owner: root
    mode: "0644"
    backup: true  # the first run may replace one that was written by hand
    validate: /usr/bin/gpuhealth config --config %s
  notify: Restart the guard

# A site may put the file there by other means, and name it in gpuhealth_config.
- name: Remove an address that is no longer used
  ansible.builtin.file:
    path: "{{ gpuhealth_webhook_file }}"
    state: absent
  when:
    - not gpuhealth_has_webhook | bool
    - gpuhealth_webhook_file not in gpuhealth_config | to_json

# Hooks that were once told of another file would not see the mode.
- name: Point the hooks at that config, and build the plugin if it is wanted
  ansible.builtin.command:
    cmd: /usr/bin/gpuhealth install --json {{ '--spank' if gpuhealth_spank | bool else '' }}
  environment:
    GPUHEALTH_CONFIG: ""
  register: gpuhealth_install
  changed_when: "'written' in (gpuhealth_install.stdout | from_json).files | map(attribute='state')"
  notify: Restart the agent and the guard

- name: Start the chosen units, and stop the others
  ansible.builtin.systemd:
    name: "{{ item }}"
    enabled: "{{ gpuhealth_is_compute | bool and item in gpuhealth_units }}"
    state: "{{ 'started' if gpuhealth_is_compute | bool and item in gpuhealth_units else 'stopped' }}"
  loop: "{{ gpuhealth_all_units }}"
