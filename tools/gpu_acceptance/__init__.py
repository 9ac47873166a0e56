"""What tools/gpu-acceptance runs. Only child processes load CUDA, so a wedged driver cannot stop the run."""
