# Keys for every case of this repository. A row of a matrix, or the command line, can override them.
discard_writes: true # nothing that a script writes, such as a checkpoint, reaches the working tree
