_target_: suite.adapters.script.Script
file: ??? # an eager training script
args: null # its arguments, as on a command line or as a list
