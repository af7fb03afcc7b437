_target_: models.forecaster.Forecaster
window: 12
width: 32
plan:
  stages: [up, relu, down, head]
  column: [up]
  row: [down]
