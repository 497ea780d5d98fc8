"""Makes a job file from a shell script, by reading it. No part of the script is ever run."""
