"""Apply a user's transforms to a recording, before its gradients are taken."""
