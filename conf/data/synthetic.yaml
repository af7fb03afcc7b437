name: synthetic
root: null
