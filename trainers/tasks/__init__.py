"""The stages of `sr-train`, each as the phases that it runs."""

from trainers.tasks.base import TrainingTask
from trainers.tasks.deterministic import DeterministicTask
from trainers.tasks.ehn import EhnTask
from trainers.tasks.fusion import FusionTask
from trainers.tasks.ihn import IhnTask
from trainers.tasks.rectify import RectifyTask
from trainers.tasks.refine import RefineTask
from trainers.tasks.stochastic import StochasticTask, TwinTask

STAGES: dict[str, tuple[type[TrainingTask], ...]] = {
    "deterministic": (DeterministicTask,),
    "refine": (RefineTask,),
    "stochastic": (TwinTask, StochasticTask),
    "fusion": (FusionTask,),
    "rectify": (RectifyTask,),
}
STAGES |= {"all": tuple(task for tasks in STAGES.values() for task in tasks), "ihn": (IhnTask,), "ehn": (EhnTask,)}
