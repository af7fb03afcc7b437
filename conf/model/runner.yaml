_target_: suite.programs.paddle_tests.Runner
file: ??? # a file that hands a class to runtime_main
loop: null # a method of that class to run as a script, in place of the harness's loop
reads: mnist # what data.root holds
environment:
  FLAGS_enable_pir_api: "0" # fleet rewrites only programs of the old IR
