_target_: my_model.MyModel
width: 32
plan: # how pipeline and tensor parallelism may cut it, by sublayer name
  stages: [up, activation, down, head]
  column: [up]
  row: [down]
