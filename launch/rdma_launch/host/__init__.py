"""A node's settings that do not outlast a reboot. Ansible applies them, and this same code does again at boot.

This package and `fabric` use relative imports, because Ansible ships them to nodes under another name.
"""
