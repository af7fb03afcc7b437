"""The virtual accelerator: a device plug-in for Paddle whose memory is the host's."""
