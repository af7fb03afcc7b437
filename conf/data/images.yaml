name: images
root: null # a folder of photos; subfolders are classes
