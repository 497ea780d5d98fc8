"""Installing with apt or dnf, from the system's sources, a mirror, a proxy or a bundle."""
