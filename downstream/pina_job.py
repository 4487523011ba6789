"""PINA: physics-informed networks for u' = u: fit, test, load, resume; a change of optimizer; two optimizers."""

import json
import os
import tempfile
from typing import ClassVar

os.environ.update(DO_NOT_TRACK="1")

import lightning.pytorch as pl
import torch
from pina import Condition, LabelTensor, Trainer
from pina.callback import MetricTracker, R3Refinement, SwitchOptimizer
from pina.domain import CartesianDomain
from pina.equation import Equation
from pina.model import FeedForward
from pina.operator import grad
from pina.optim import TorchOptimizer
from pina.problem import SpatialProblem
from pina.solver import PhysicsInformedSingleModelSolver, SelfAdaptivePhysicsInformedSolver


class Growth(SpatialProblem):
    output_variables: ClassVar = ["u"]
    spatial_domain = CartesianDomain({"x": [0, 1]})
    domains: ClassVar = {"start": CartesianDomain({"x": 0.0}), "inside": CartesianDomain({"x": [0, 1]})}
    conditions: ClassVar = {
        "start": Condition(domain="start", equation=Equation(lambda x, u: u - 1)),
        "inside": Condition(domain="inside", equation=Equation(lambda x, u: grad(u, x) - u)),
    }


def parts():
    pl.seed_everything(0)
    problem = Growth()
    problem.discretise_domain(20, "random")
    return {"problem": problem, "model": FeedForward(1, 1, layers=[16], func=torch.nn.Tanh)}


def solver():
    return PhysicsInformedSingleModelSolver(**parts(), optimizer=TorchOptimizer(torch.optim.Adam, lr=2e-2))


def trainer(solver, **flags):
    return Trainer(solver, accelerator="cpu", devices=1, enable_model_summary=False, **flags)


def error(solver):
    x = torch.linspace(0, 1, 11)[:, None]
    return round(float((solver(LabelTensor(x, ["x"])).tensor.detach() - x.exp()).abs().mean()), 6)


def fit_and_resume():
    split = {"train_size": 0.6, "val_size": 0.2, "test_size": 0.2, "shuffle": False}
    (fit := trainer(first := solver(), max_epochs=15, callbacks=[tracker := MetricTracker()], **split)).train()
    path = fit.checkpoint_callback.best_model_path
    figures = {
        "checkpoint": os.path.basename(path),
        "tracked": len(tracker.metrics["train_loss"]),
        "last_tracked": round(float(tracker.metrics["train_loss"][-1]), 6),
        "error": error(first),
        "test_loss": round(fit.test()[0]["test_loss"], 6),
        "loaded_error": error(PhysicsInformedSingleModelSolver.load_from_checkpoint(path, **parts())),
    }
    (again := trainer(second := solver(), max_epochs=25, **split)).train(ckpt_path=path)
    return figures | {"resumed_global_step": again.global_step, "resumed_error": error(second)}


def switch():
    callbacks = [
        SwitchOptimizer(TorchOptimizer(torch.optim.LBFGS, max_iter=3), epoch_switch=4),
        R3Refinement(2, condition_to_update="inside"),
    ]
    trainer(model := solver(), max_epochs=6, callbacks=callbacks).train()
    return {"switched_error": error(model)}


def adaptive():
    (fit := trainer(model := SelfAdaptivePhysicsInformedSolver(**parts()), max_epochs=5, batch_size=8)).train()
    return {"adaptive_global_step": fit.global_step, "adaptive_error": error(model)}


def main():
    return fit_and_resume() | switch() | adaptive()


if __name__ == "__main__":
    start = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            figures = main()
        finally:
            os.chdir(start)
    print("\n" + json.dumps(figures))
