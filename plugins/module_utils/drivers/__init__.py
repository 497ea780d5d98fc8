"""NVIDIA's network and GPU drivers."""
