# ansible-playbook -i INVENTORY gpuhealth.yml -e gpuhealth_package=/path/to/slurm-gpuhealth.deb
- name: Install gpuhealth
  hosts: compute:login
  become: true
  roles:
    - gpuhealth
