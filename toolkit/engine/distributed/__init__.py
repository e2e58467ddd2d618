"""Starting the ranks of a job, and sharing a task between them."""
