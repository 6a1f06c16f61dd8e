"""Record what torch does to stand-in tensors as bound symbols."""
