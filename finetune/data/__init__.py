"""From the files people have to tokens with target masks. No MLX and no MPI."""
