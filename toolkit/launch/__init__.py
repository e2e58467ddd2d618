"""Starting, joining and supervising the processes of a job. Nothing here knows a task."""

from .agreement import confirm_one_job
from .environment import unused_allocation
from .launcher import launch
from .rendezvous import join_job_from_environment

__all__ = ["confirm_one_job", "join_job_from_environment", "launch", "unused_allocation"]
