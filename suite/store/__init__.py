"""The only code that imports MLflow. `location` and `tracker` do not, so that the import can happen off to one side."""
