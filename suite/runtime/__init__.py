"""Starting, watching and stopping processes: `launch` is the controller's half, and `worker` the other."""
