# From the repository's root: fulmen fit --config examples/gpt.yaml
seed_everything: 0
model:
  class_path: examples.gpt.GPT
  init_args:
    width: 96
    layers: 2
    heads: 4
    context: &context 64
    lr: 6e-3
data:
  class_path: examples.gpt.Text
  init_args:
    path: null # a file or folder; by default the source of Python's standard library
    context: *context
    batch_size: 32
trainer:
  max_steps: 800
  val_check_interval: 160
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0
  callbacks:
    - class_path: ModelCheckpoint
      init_args: { monitor: val_loss, save_last: true }
