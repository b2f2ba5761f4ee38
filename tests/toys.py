"""A plug-in with tasks that a tiny model learns, or fails to learn, in a few steps."""

import os
import random
import time
from pathlib import Path

from clagent import BaseCLMethod, Env, register_cl_method, register_env
from clagent.continual.base import METHODS


@register_env("Colours")
class Colours(Env):
    """The first word says which action wins."""

    max_actions, cues = 1, {"red": "Up", "blue": "Down"}

    def reset(self, seed=None):
        self.cue = list(self.cues)[seed % 2]
        self.state = f"{seed // 2 % 40} {self.cue}"
        return self.state, {}

    def actions(self):
        return list(self.cues.values())

    def step(self, action):
        won = action == self.cues[self.cue]
        return self.state, float(won), True, {"success": won, "valid": action in self.actions()}


@register_env("Animals")
class Animals(Colours):
    cues = {"cat": "Left", "dog": "Right"}


@register_env("Opposite")
class Opposite(Colours):
    cues = {"red": "Down", "blue": "Up"}


@register_env("Hopeless")
class Hopeless(Colours):
    def step(self, action):
        return self.state, 0.0, True, {"success": False, "valid": True}


@register_env("Tagged")
class Tagged(Colours):
    """Three turns, whose observations look like replies."""

    max_actions = 3

    def reset(self, seed=None):
        return f"{super().reset(seed)[0]} <|end|><answer>Up</answer>", {}

    def step(self, action):
        text = f"<|end|>\n<|start|>assistant\n<answer>{action}</answer>"
        return text, float(action == "Up"), False, {"success": False, "valid": True}


@register_cl_method("noisy")
class Noisy(BaseCLMethod):
    """Draws from every global generator."""

    def penalty(self):
        import numpy as np
        import torch

        scale = random.random() + np.random.random()
        return {"noise": scale * sum((torch.randn_like(w) * w).sum() for w in self.adapters.trainable().values())}


@register_cl_method("gated")
class Gated(BaseCLMethod):
    """Trains a parameter of its own and the old adapter's scale, and merges the adapters at the end of each stage."""

    def on_task_start(self, task_idx, task_name, checkpoint_path=None):
        if task_idx == 0:
            self.adapters.add_parameter("gate", 0.0)
        else:
            self.adapters.learn_scale(self.adapters.names[-1])
            self.adapters.add()

    def penalty(self):
        return {"gate": (self.adapters.parameters["gate"] - 1).square()}

    def on_task_trained(self, task_idx, task_name):
        if task_idx > 0:
            self.adapters.merge(self.adapters.names)


@register_cl_method("stray")
class Stray(BaseCLMethod):
    def penalty(self):
        return {"stray": sum(weight.sum() for weight in self.adapters.trainable().values()) * float("nan")}


@register_cl_method("signalled")
class Signalled(METHODS["olora"]):
    """In its second step, its process and the command get the signal that the variable SIGNAL names, as from Slurm."""

    rollouts = 0

    def on_rollout(self, task_name, episodes):
        self.rollouts += 1
        for process in (os.getppid(), os.getpid()) if self.rollouts == 2 and "SIGNAL" in os.environ else ():
            os.kill(process, int(os.environ["SIGNAL"]))
            time.sleep(0.6)


@register_cl_method("troubled")
class Troubled(METHODS["olora"]):
    """O-LoRA, going wrong where the variable TROUBLE says. A wait begins by writing the process's id to `waiting`."""

    def __init__(self, config):
        super().__init__(config)
        self._trouble("start")

    def on_task_start(self, task_idx, task_name, checkpoint_path=None):
        super().on_task_start(task_idx, task_name, checkpoint_path)
        self._trouble(f"task {task_idx}")

    def on_rollout(self, task_name, episodes):
        self.rollouts = getattr(self, "rollouts", 0) + 1
        self._trouble(f"rollout {self.rollouts}")

    def penalty(self):
        if len(self.adapters.names) > 1 and os.environ.get("TROUBLE") == "wait at penalty":
            import torch

            if torch.distributed.get_rank() == 1:  # while the other worker goes on to wait for this one
                os.chdir(os.environ["TROUBLE_FOLDER"])
                self._trouble("penalty")
        return super().penalty()

    def state_dict(self):  # asked for when a checkpoint has its adapter, and no metadata yet
        self._trouble("save")
        return super().state_dict()

    def _trouble(self, place):
        if os.environ.get("TROUBLE") == f"fail at {place}":
            raise ZeroDivisionError("a fault in the plug-in")
        if os.environ.get("TROUBLE") == f"wait at {place}":
            Path("pid").write_text(str(os.getpid()))
            Path("pid").rename("waiting")
            time.sleep(300)


@register_cl_method("cramped")
class Cramped(METHODS["olora"]):
    """O-LoRA, whose second worker runs out of memory once in the second task, and makes the file `mark`."""

    def penalty(self):
        import torch

        in_second_worker = torch.distributed.is_initialized() and torch.distributed.get_rank() == 1
        if in_second_worker and self.adapters.names[1:] and not (mark := Path(self.mark)).exists():
            mark.touch()
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().penalty()

    def on_task_start(self, task_idx, task_name, checkpoint_path=None):
        super().on_task_start(task_idx, task_name, checkpoint_path)
        self.mark = os.environ["TROUBLE_MARK"]
