# @package _global_
# Mistakes in a user's own script, for the self-test. Each control is given `sound` alone.
fault:
  _target_: suite.tools.faults.process.InScript
  enabled: true
  step: 0
  selftest:
    scripts:
      - {title: the loss divided by the number of ranks, mistake: divided_twice, check: gradients}
      - {title: a gather that drops gradients, sound: contrastive, mistake: gather_drops_gradient, check: gradients}
      - title: a mean of means over ragged batches
        sound: ragged
        mistake: mean_of_means
        check: gradients
        overrides: verify.reference=global_batch
      - {title: weights loaded on rank 0 alone, mistake: loaded_on_rank_0, check: replicas}
      - {title: the forward pass under no_sync, mistake: forward_under_no_sync, check: reduction}
      - {title: clipping before the exchange, sound: by_hand, mistake: clipped_before_exchange, check: reduction}
      - {title: a norm over a slice, sound: tensor, mistake: inner_norm, check: loss}
      - {title: an optimizer that fleet has not wrapped, sound: tensor, mistake: optimizer_not_wrapped, check: update}
      - {title: micro-batches divided twice, sound: pipeline, mistake: divided_twice, check: gradients}
      - {title: the schedule stepped once per rank, mistake: schedule_per_rank, note: moves twice}
      - {title: each rank shuffles all the data, mistake: own_shuffle, note: same samples}
    jobs: # later in a whole job, and so in its miniature
      - {title: a layer unfrozen after wrapping, mistake: unfreezes_late, check: reduction}
      - {title: the rate lowered on rank 0 alone, mistake: lowers_rate_on_rank_0, check: replicas}
      - {title: a short batch skipped on rank 0, mistake: skips_short_batch, check: completion}
      - {title: a resume that repeats an epoch, mistake: repeats_epoch, check: resume, resumes: true}
      - {title: an evaluation that counts its padding, mistake: counts_padding, check: evaluation}
      - {title: an evaluation of one shard, mistake: own_shard_only, check: evaluation}
      - {title: training left in eval mode, mistake: stays_in_eval_mode, note: in eval mode}
      - {title: the same order in every epoch, mistake: same_order, note: the same order}
      - {title: every rank writes the checkpoint, mistake: all_ranks_save, note: several ranks write}
