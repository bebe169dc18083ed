"""From priced calls to usage rows. A `Tally` adds up a task's calls, and `task.tasks_of` makes the rows."""
