"""The back end behind `torch.compile(model, backend="sferic")`. It jits each graph that Dynamo hands over."""
