"""`tfmel doctor`: diagnose the environment, with a hint for each problem."""

from tfmel.models.diagnostics import check_backend, check_hardware, check_packages, check_weights
from tfmel.utils.logs import logger


def doctor() -> list[str]:
    """Log the hardware, library versions, backend and local weights, and return the problems.

    Example:
        >>> problems = tfmel.doctor()
    """
    problems = check_hardware() + check_packages() + check_backend() + check_weights()
    for problem in problems:
        logger.warning(f"Problem: {problem}")
    if not problems:
        logger.info("No problems found")
    return problems
