"""Keep compiled traces on disk, so that another process can check their guards and run them."""
