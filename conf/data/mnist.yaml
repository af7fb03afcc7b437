name: mnist
root: null # a folder of IDX files; MNIST is downloaded if null
