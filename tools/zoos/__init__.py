"""The architectures of other libraries, each built small with random weights."""
