"""What a study can predict. Each task is one module here, and other code asks the task.

To add a task, subclass `Task` and pass the class to `register_task`. Importing this package loads
no torch, so plans compile and logs are audited without it.
"""

from typing import TYPE_CHECKING

from secure_fed.errors import InputError
from secure_fed.tasks.base import Task
from secure_fed.tasks.classification import Classification
from secure_fed.tasks.multilabel import Multilabel
from secure_fed.tasks.regression import Regression
from secure_fed.tasks.segmentation import Segmentation
from secure_fed.tasks.survival import Survival

if TYPE_CHECKING:
    from secure_fed.study.keys.data_keys import Data

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Multilabel, Regression, Survival, Segmentation)
}
BUILT_IN_TASKS = tuple(TASKS)  # all of these have a linear head
DEFAULT_TASK = Classification.name


def register_task(task: type[Task]) -> None:
    """Let studies in this process name `task` as their `data.task`.

    Raises:
        InputError: If another task has the same name.
    """
    if TASKS.setdefault(task.name, task) is not task:
        raise InputError(f"another task is called {task.name}; choose a new name")


def task_of(data: "Data") -> Task:
    """Return the task that a study's `[data]` section names, set up with that section."""
    return TASKS[data.task](data)


def task_named(name: object) -> type[Task]:
    """Return the task for a `data.task` that has not been checked yet.

    An unset name gives the default task. An unknown one, which is refused later, gives `Task`.
    """
    return TASKS.get(DEFAULT_TASK if name is None else str(name), Task)
