"""What Sferic knows of ATen's operators: their traits, effects, shapes and layouts."""
