defaults:
  - schema
  - _self_
  - optimizer: adam
  - data: synthetic
  - launcher: auto
  - strategy: data_parallel
  - model: mnist_cnn
  - matrix: null
  - fault: none
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

world_size: 2
device: auto # auto, cpu, gpu, virtual, xpu, or the name of a custom device
precision: fp32 # fp32, fp64, fp16 or bf16
amp_level: O1 # under fp16 or bf16; O2 casts the weights too, and keeps float32 masters
steps: 10 # or all, for a script that is to run to its own end
seed: 0
batch_size: 8 # global
accumulate: 1 # forward and backward passes per update
recompute: false
loss_factor: 1.0 # multiplies the loss before backward
timeout: 120 # seconds without progress

python: null # the ranks' interpreter
against: null # a git ref to compare with
against_python: null # another interpreter to compare with
out: null # a new folder under outputs/ if null
discard_writes: true # if false, what the verified launch of a script writes is real
accept: [] # checks that may stay inconclusive

baseline:
  dir: null
  missing: null # error, record or ignore; if null, error for `suite gate` and ignore for `suite run`

verify:
  steps: null # how many steps stream tensors to the reference; all if null
  every: null # after those, compare the ranks at every so many steps, and at the last; at each if null
  reference: auto # auto, per_shard, global_batch or none
  device: shared # the reference's: shared, turns, offload, own or cpu
  epochs: 3 # how many short epochs a script's miniature runs; 0 for none
  evaluation: true # what a script reports of an evaluation must be what it reports alone
  resume: false
  resume_world_size: null # resume on this many ranks, through Paddle's distributed checkpoints

timing:
  enabled: true
  threshold: 0.05
  budget: 50 # seconds per case
  steps: 30 # per launch, at most
  warmup: 3
  concurrent: true # false where two versions do not fit in device memory at once

memory:
  threshold: 0.1

compat:
  gloo_fp16_sum: true
  gloo_groups: true
  gloo_p2p: true
  gloo_all_to_all: true
  moe_routing: true
  moe_scatter: true
  static_gloo: true
  engine_gloo: true
  checkpoint_place: true
  reshard_partial: true
  mesh_coordinates: true
  engine_barrier: true
  engine_p2p: true
  engine_iterable: true
  old_ir_operators: true
  sync_batch_norm: true
  uneven_batch_norm: true
  tensor_parallel: true
  embedding_fp64: true
  gpu_names: true
  fused_buffers: true
  flashmask: true
  fused_rms_norm: true
  mark_tied: true
  scaler_overflow: true
  stage2_scaling: true
  stage3_decay: true

hydra:
  output_subdir: null
  job:
    name: suite
  help:
    app_name: suite run
    header: "Run cases, check them and log them to MLflow.\n\nusage: suite run|gate [-m] [OVERRIDE ...] [-- COMMAND]\n"
    footer: "Exit status: 0 pass, 1 regression, 2 bad input, 3 could not judge. --hydra-help lists Hydra's flags."
