"""What traces know of torch.distributed: collectives and their waits."""
