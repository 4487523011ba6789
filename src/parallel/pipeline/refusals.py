"""The errors for a step that a pipeline cannot run."""

from ...errors import MisconfigurationException


def out_of_order(block: str) -> MisconfigurationException:
    """For a block that runs when it is not its turn."""
    return MisconfigurationException(
        f"{block} runs twice in this step, or out of turn, unlike in the earlier ones. Run the same blocks in "
        "each step, or name with blocks= only the lists that always run once."
    )


def not_run(block: str) -> MisconfigurationException:
    """For a micro-batch whose step ends too early."""
    return MisconfigurationException(
        f"The step has returned before it ran {block}, for which other stages wait. Run the model on every batch, "
        "and return None after that to leave one out."
    )


def auxiliary_loss(block: str) -> MisconfigurationException:
    """For a step that reaches into a block."""
    return MisconfigurationException(
        f"The step uses a value from inside {block}, such as an auxiliary loss, which the other stages of the pipeline "
        "do not have. Keep it in an attribute of its layer, from the first step on, or use another strategy."
    )


def on_another_stage(origin: str, user: str) -> MisconfigurationException:
    """For a block or a loss that is given a placeholder."""
    return MisconfigurationException(
        f"{user} needs {origin}, which is on another stage of the pipeline. An output crosses the cuts if the "
        "first step uses it with gradients enabled. Have the blocks pass the tensor on, or move the cut."
    )


def between_models(error: MisconfigurationException) -> MisconfigurationException:
    """Adds the likely cause to an error that comes after one list of blocks has run, and before another has."""
    return MisconfigurationException(
        f"{error} Under submodule_plans, only the last stage has the output of the model that is called first. Call "
        "both models before you read it. If it is the other's input, leave the submodule out of submodule_plans."
    )
