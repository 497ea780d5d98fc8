"""Bare Debian machines for the playbooks: QEMU guests, or containers that run systemd."""
