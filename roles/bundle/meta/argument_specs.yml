---
argument_specs:
  inventory:
    short_description: Packages for nodes with no network, from one file
    options:
      bundle_file:
        type: path
        description: A bundle on the machine that runs Ansible. `playbooks/bundle.yml` writes it, and the other
          playbooks then install from it alone.
      bundle_sha256:
        type: str
        description: The checksum that `playbooks/bundle.yml` printed.
