# Keys for every case of this repository. A row of a matrix, or the command line, can override them.
# steps: 20
