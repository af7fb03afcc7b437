name: text
root: null # a UTF-8 text file
