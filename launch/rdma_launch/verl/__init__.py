"""What the kit knows of VERL from outside. Importing these modules never imports VERL."""
