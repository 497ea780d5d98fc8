"""Ray on one node. `private.py` holds every private symbol of Ray that the kit uses."""
