"""Pipeline parallelism. Every stage runs the user's step, with placeholders for what the others compute.

To follow a training batch, start at `step/schedule.py`, which gives the order of the passes. It calls the `Pipeline` of
`stage.py`, which receives and sends each micro-batch's activations and gradients. While the step runs, the hooks on the
blocks call the `StagePass` of `micro_batch.py`.

In validation and in any other call, they call the `JointPass` of `joint_pass.py`. A trial is such a pass, watched by
`trial.py` to see whether the model can be cut.
"""
