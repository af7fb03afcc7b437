"""Built-in workloads. Installed as `suite.models`."""
