"""Starting, joining and supervising the processes of a job. Nothing here knows a task."""

from .launcher import launch
from .rendezvous import join_job_from_environment

__all__ = ["join_job_from_environment", "launch"]
