from .task_kinds import Eraser as Eraser
