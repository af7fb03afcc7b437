# Always starts ranks through paddle.distributed.launch.
name: launch
host: 127.0.0.1 # this machine's address, as the other nodes reach it
interface: null # Gloo's network interface; lo when host is a loopback address
nodes: [] # one command prefix for each further node, such as "ssh node1"
