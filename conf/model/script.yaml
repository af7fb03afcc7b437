_target_: suite.programs.script.Script
file: ??? # an eager training script
args: null # its arguments, as on a command line or as a list
