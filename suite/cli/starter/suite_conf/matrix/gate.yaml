# The cases of `suite gate matrix=gate`. Each row is a line of overrides, and may sweep as in `-m`.
cases:
  - model=my_model strategy=data_parallel,sharding
  # - model=script model.command="python train.py --epochs 1"
