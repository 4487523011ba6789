# 124M parameters, for a GPU:
# fulmen fit --config examples/gpt.yaml --config examples/gpt_124m.yaml --data.path=FOLDER
model:
  init_args:
    width: 800
    layers: 16
    heads: 10
    context: &context 1024
    lr: 6e-4
data:
  init_args:
    context: *context
    batch_size: 16
    most_bytes: 1_000_000_000
trainer:
  precision: bf16-mixed
  accumulate_grad_batches: 4
  max_steps: 5_000
  val_check_interval: 1_000
