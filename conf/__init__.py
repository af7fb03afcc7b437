"""Built-in config. Installed as `suite.conf`."""
