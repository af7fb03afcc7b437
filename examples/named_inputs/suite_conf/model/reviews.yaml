_target_: reviews.Reviews
width: 8
pad_to: 0
plan:
  stages: [embed, up, act, down, pool, head]
  column: [up]
  row: [down]
