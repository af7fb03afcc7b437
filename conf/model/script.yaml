_target_: suite.programs.script.Script
file: ??? # an eager training script
args: null # its arguments, as on a command line or as a list
reference_args: null # its arguments when it runs alone, as its own reference; `args` if null
resume_args: null # its arguments when it resumes from its own checkpoint, under verify.resume=true
