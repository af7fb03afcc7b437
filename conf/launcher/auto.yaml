# Forks CPU ranks, and starts GPU ranks or several nodes through paddle.distributed.launch.
name: auto
host: 127.0.0.1 # this machine's address, as the other nodes reach it
interface: null # Gloo's network interface; lo when host is a loopback address
nodes: [] # one command prefix for each further node, such as "ssh node1"
