"""Starting, joining and supervising the processes of a job. Nothing here knows a task."""
