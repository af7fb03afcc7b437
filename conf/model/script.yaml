_target_: suite.programs.script.Script
command: null # the command that starts training, as typed in a shell; in place of `file` and `args`
file: null # an eager training script
args: null # its arguments, as on a command line or as a list
reference_args: null # its arguments when it runs alone, as its own reference; `args` if null
resume_args: null # its arguments when it resumes from its own checkpoint, under verify.resume=true
miniature_args: null # further arguments for its miniature, such as those that bring an evaluation forward
