"""What runs a Call: on the CPU, on GPUs, or across machines."""
